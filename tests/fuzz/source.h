#pragma once

#include <google/protobuf/message.h>

#include <cstdint>
#include <span>
#include <string>

namespace shardkeep {

// Turns a fuzzer's bytes into choices. Most numbers are small, so that requests often name what
// exists, and the others lie at the edges of their types. After the last byte come zeros.
class Source {
 public:
  explicit Source(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  bool empty() const { return bytes_.empty(); }
  int Below(int bound) { return Byte() % bound; }
  int64_t Number();
  std::string Text();
  // Changes some of the fields, at any depth.
  void Alter(google::protobuf::Message& message);

 private:
  uint8_t Byte();
  void Set(google::protobuf::Message& message, const google::protobuf::FieldDescriptor& field);

  std::span<const uint8_t> bytes_;
};

}  // namespace shardkeep
