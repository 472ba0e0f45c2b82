// Assertions on absl::Status and absl::StatusOr.
#pragma once

#include <gtest/gtest.h>

#include "absl/strings/match.h"
#include "common/status.h"

namespace shardkeep {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

inline testing::AssertionResult Mentions(const absl::Status& status, absl::string_view text) {
  if (!status.ok() && absl::StrContains(status.message(), text)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "expected an error with \"" << text << "\", got " << status;
}

// Throws on a failure, which GoogleTest reports.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

// On a thread or in a process that GoogleTest does not watch, makes an exception a failure.
template <typename Work>
void Catching(const Work& work) {
  try {
    work();
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
}

}  // namespace shardkeep

#define ASSERT_OK(result) ASSERT_EQ(::shardkeep::StatusOf(result), absl::OkStatus())
#define EXPECT_OK(result) EXPECT_EQ(::shardkeep::StatusOf(result), absl::OkStatus())
#define EXPECT_ERROR(result, text) \
  EXPECT_TRUE(::shardkeep::Mentions(::shardkeep::StatusOf(result), text))
