#pragma once

#include <cstdlib>
#include <string_view>

// Whether this process tests that mutant of tests/Mutants.cmake.
inline bool IsMutant(std::string_view name) {
  static const char* const chosen = std::getenv("MUTANT");
  return chosen != nullptr && name == chosen;
}
