// The imitation is as harsh as it claims.
#include "tests/support/fake_gpu/world.h"

#include <gtest/gtest.h>

#include "common/device/cuda/cuda_device.h"
#include "tests/support/expect.h"

namespace shardkeep::fake {
namespace {

class ImitationTest : public testing::Test {
 protected:
  const std::shared_ptr<World> world = std::make_shared<World>(Timing::kLate, 0);
  Process& process = world->NewProcess();
  CudaDevice device{world->Cuda(process, 0)};
};

TEST_F(ImitationTest, TheHostCannotReadTheGpusMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  for (const auto allocate : {&Device::Allocate, &Device::AllocateShared}) {
    const auto buffer = Must((device.*allocate)(4));
    EXPECT_DEATH(std::cout << *buffer->as<volatile int>(), "");
  }
}

TEST_F(ImitationTest, MemoryIsSharedWithTheFramework) {
  world->SetCapacity(1000);
  std::byte* const cached = Must(world->Malloc(process, 0, 600));
  EXPECT_TRUE(absl::IsResourceExhausted(device.Allocate(600).status()));
  world->Free(process, cached);
  EXPECT_OK(device.Allocate(600));
}

TEST_F(ImitationTest, AFirstLaunchAndAFreeWaitForAllWork) {
  int done = 0;
  const auto launch = [&](const std::string& kernel) {
    world->Launch(process, nullptr, kernel, [&] { ++done; });
  };
  launch("a");
  launch("a");
  EXPECT_EQ(done, 0);
  launch("b");
  EXPECT_EQ(done, 2);
  world->Free(process, Must(world->Malloc(process, 0, 1)));
  EXPECT_EQ(done, 3);
}

TEST_F(ImitationTest, AKernelsFaultShowsLaterAndLasts) {
  const auto buffer = Must(device.Allocate(4));
  const std::unique_ptr<Stream> stream = device.NewStream();
  process.fail_next_kernel = true;
  stream->Accumulate({{buffer->as<float>(), 1, 0}});
  EXPECT_OK(device.Poll());
  stream->Drain();
  EXPECT_ERROR(device.Poll(), "illegal memory access");
  EXPECT_ERROR(device.Allocate(4), "illegal memory access");
}

TEST_F(ImitationTest, AnEventDiesWithItsExporter) {
  CudaDevice trainer(world->Cuda(world->NewProcess(), 0));
  auto exported = Must(device.NewFences(1, /*exported=*/true));
  const auto imported = Must(trainer.ImportFences(Must(exported->Export())));
  exported = nullptr;
  imported->Record(0, *trainer.NewStream());
  EXPECT_ERROR(trainer.Poll(), "has destroyed it");
}

}  // namespace
}  // namespace shardkeep::fake
