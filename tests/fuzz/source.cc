#include "tests/fuzz/source.h"

#include <array>
#include <limits>

namespace shardkeep {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

uint8_t Source::Byte() {
  if (bytes_.empty()) return 0;
  const uint8_t byte = bytes_.front();
  bytes_ = bytes_.subspan(1);
  return byte;
}

int64_t Source::Number() {
  const uint8_t kind = Byte();
  if (kind < 160) return kind % 5;
  if (kind < 192) return Byte();
  const uint64_t edge = (uint64_t{1} << Below(64)) - kind % 2;
  return static_cast<int64_t>(kind % 4 < 2 ? edge : -edge);
}

std::string Source::Text() {
  constexpr std::array kTexts = {"", "job", "a", "b", "cpu", "127.0.0.1:1", "\"\n\\{", "../x"};
  const int kind = Below(kTexts.size() + 1);
  return kind < std::ssize(kTexts) ? kTexts[kind] : std::string(size_t{Byte()} * 40, 'x');
}

void Source::Alter(Message& message) {
  const auto& type = *message.GetDescriptor();
  for (int changes = Below(4); changes > 0 && type.field_count() > 0; --changes) {
    Set(message, *type.field(Below(type.field_count())));
  }
}

void Source::Set(Message& message, const FieldDescriptor& field) {
  const auto& fields = *message.GetReflection();
  const bool repeated = field.is_repeated();
  if (Below(16) == 15) return fields.ClearField(&message, &field);
#define SK_PUT(Type, value) \
  (repeated ? fields.Add##Type(&message, &field, value) : fields.Set##Type(&message, &field, value))
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return SK_PUT(Int32, static_cast<int32_t>(Number()));
    case FieldDescriptor::CPPTYPE_UINT32:
      return SK_PUT(UInt32, static_cast<uint32_t>(Number()));
    case FieldDescriptor::CPPTYPE_INT64:
      return SK_PUT(Int64, Number());
    case FieldDescriptor::CPPTYPE_UINT64:
      return SK_PUT(UInt64, Number());
    case FieldDescriptor::CPPTYPE_ENUM:
      return SK_PUT(EnumValue, static_cast<int>(Below(2) == 0 ? Below(9) : Number()));
    case FieldDescriptor::CPPTYPE_BOOL:
      return SK_PUT(Bool, Below(2) == 0);
    case FieldDescriptor::CPPTYPE_FLOAT:
      return SK_PUT(Float, static_cast<float>(Number()));
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return SK_PUT(Double, static_cast<double>(Number()));
    case FieldDescriptor::CPPTYPE_STRING:
      return SK_PUT(String, Text());
    case FieldDescriptor::CPPTYPE_MESSAGE:
      if (!repeated) return Alter(*fields.MutableMessage(&message, &field));
      const int index = Below(fields.FieldSize(message, &field) + 1);
      return Alter(index == fields.FieldSize(message, &field)
                       ? *fields.AddMessage(&message, &field)
                       : *fields.MutableRepeatedMessage(&message, &field, index));
  }
}

}  // namespace shardkeep
