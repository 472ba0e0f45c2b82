#include "common/checkpoint/files.h"

#include "common/base/temporary_directory.h"
#include "tests/support/draw.h"
#include "tests/support/expect.h"

namespace shardkeep {
namespace {

TEST(FileWriter, PiecesOfAnySizeComeBackInOrder) {
  const TemporaryDirectory directory = Must(TemporaryDirectory::Make());
  Draw draw(0);
  for (const int size : {0, 1, 4 << 20, (9 << 20) + 7}) {
    std::string text(size, '\0');
    for (int at = 0; at < size; at += 509) text[at] = static_cast<char>(at / 509);
    const std::filesystem::path path = directory.path() / std::to_string(size);
    FileWriter writer = Must(FileWriter::Create(path));
    for (std::span<const std::byte> rest = BytesIn(text); !rest.empty();) {
      const size_t piece = std::min<size_t>(rest.size(), draw.Between(0, 5 << 20));
      ASSERT_TRUE(writer.Append(rest.first(piece)).ok());
      rest = rest.subspan(piece);
    }
    EXPECT_TRUE(VerifyFile(directory.path(), Must(writer.Finish())).ok());
    std::string read(Must(SizeOfFile(path)), '\0');
    ASSERT_TRUE(ReadAt(path, 0, BytesIn(read)).ok());
    EXPECT_TRUE(read == text);
  }
}

}  // namespace
}  // namespace shardkeep
