// The contract of Device and Stream, on every implementation.
#include <cmath>

#include "common/base/clock.h"
#include "common/device/cpu_kernels.h"
#include "tests/support/draw.h"
#include "tests/support/platform.h"
#include "tests/support/workbench.h"

namespace shardkeep {
namespace {

constexpr int kElements = 30'000;
// Long enough that work which does not wait for it gets ahead.
constexpr absl::Duration kDelay = absl::Milliseconds(50);

// More pieces than one launch takes, of which some are empty, some are not aligned, and one is of
// several tiles. Each is a start and a count.
std::vector<std::pair<int, int>> DrawPieces(Draw& draw) {
  std::vector<std::pair<int, int>> pieces = {{0, 9'001}};
  for (int start = 9'024; pieces.size() < 300; start += 64) {
    pieces.emplace_back(start + (draw.OneIn(3) ? draw.Between(1, 7) : 0), draw.Between(0, 56));
  }
  return pieces;
}

// Normal values as the bytes of some type.
std::vector<std::byte> DrawValues(Draw& draw, DType dtype) {
  std::vector<std::byte> bytes(kElements * SizeOf(dtype));
  std::byte* next = bytes.data();
  for (const float value : draw.Normals(kElements)) {
    const uint16_t half =
        dtype == DType::kFloat16 ? Float16::From(value).bits : BFloat16::From(value).bits;
    std::memcpy(next, dtype == DType::kFloat32 ? static_cast<const void*>(&value) : &half,
                SizeOf(dtype));
    next += SizeOf(dtype);
  }
  return bytes;
}

// Arrays that exist twice: on the host, where the CPU's kernels give the answer, and on the device.
struct ArrayPairs {
  enum Side { kHost, kDevice };

  template <typename T = float>
  T* At(Side side, int array, int64_t start, DType dtype = DType::kFloat32) {
    std::byte* bytes = side == kHost ? host[array].data() : device[array].data();
    return reinterpret_cast<T*>(bytes + start * SizeOf(dtype));
  }
  void Add(std::vector<std::byte> values) {
    device.push_back(bench.Upload(values));
    host.push_back(std::move(values));
  }
  void ExpectSameBits() {
    for (size_t i = 0; i < host.size(); ++i) EXPECT_TRUE(bench.Read(device[i]) == host[i]) << i;
  }

  Workbench bench;
  std::vector<std::vector<std::byte>> host = {};
  std::vector<std::span<std::byte>> device = {};
};

constexpr std::array kFloatTypes = {DType::kFloat32, DType::kBFloat16, DType::kFloat16};

class DeviceTest : public testing::TestWithParam<Platform> {
 protected:
  static void Run(const std::function<void(Device&)>& work) {
    RunOn(GetParam(), 1, [&](Member& member) { work(*member.device); });
  }
};

TEST_P(DeviceTest, NewMemoryIsZerosAndTooMuchIsRefused) {
  Run([](Device& device) {
    Workbench bench(device);
    for (const auto allocate : {&Device::Allocate, &Device::AllocateShared}) {
      const auto buffer = Must((device.*allocate)(100'001));
      EXPECT_TRUE(bench.Read(buffer->bytes()) == std::vector<std::byte>(100'001));
    }
    EXPECT_GT(device.FreeBytes(), 0);
    EXPECT_TRUE(absl::IsResourceExhausted(device.Allocate(int64_t{1} << 60).status()));
  });
}

TEST_P(DeviceTest, AccumulateHasTheBitsOfTheCpu) {
  Run([](Device& device) {
    for (const DType dtype : kFloatTypes) {
      Draw draw(1);
      ArrayPairs arrays{Workbench(device)};
      arrays.Add(DrawValues(draw, DType::kFloat32));
      arrays.Add(DrawValues(draw, dtype));
      std::vector<AccumulateTask> tasks;
      for (const auto& piece : DrawPieces(draw)) {
        const float scale = draw.Between(0, 2) * 0.7F;
        const bool adds = !draw.OneIn(4);
        const float bound = draw.OneIn(2) ? INFINITY : 1;
        const auto task = [&](ArrayPairs::Side side) {
          const void* addend = adds ? arrays.At(side, 1, piece.first, dtype) : nullptr;
          return AccumulateTask{
              arrays.At(side, 0, piece.first), piece.second, scale, addend, -bound, bound, dtype};
        };
        RunOnCpu(task(ArrayPairs::kHost));
        tasks.push_back(task(ArrayPairs::kDevice));
      }
      arrays.bench.stream().Accumulate(tasks);
      arrays.ExpectSameBits();
    }
  });
}

TEST_P(DeviceTest, CastRoundsEachValue) {
  Run([](Device& device) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      for (const int start : {0, 3}) {
        Workbench bench(device);
        const std::vector<float> values = Draw(start).Normals(9'001);
        const auto source = bench.Upload(values).subspan(start);
        const auto target = bench.Upload(std::vector<uint16_t>(values.size())).subspan(start);
        bench.stream().Cast({{source.data(), std::ssize(source), target.data(), dtype}});
        std::vector<uint16_t> expected;
        for (const float value : std::span(values).subspan(start)) {
          expected.push_back(dtype == DType::kFloat16 ? Float16::From(value).bits
                                                      : BFloat16::From(value).bits);
        }
        EXPECT_TRUE(bench.Read(target) == expected);
      }
    }
  });
}

TEST_P(DeviceTest, CastsOfAnyTypeHaveTheBitsOfTheCpu) {
  Run([](Device& device) {
    for (const DType from : kFloatTypes) {
      for (const DType to : {DType::kBFloat16, DType::kFloat16}) {
        Draw draw(4);
        ArrayPairs arrays{Workbench(device)};
        arrays.Add(DrawValues(draw, from));
        arrays.Add(DrawValues(draw, to));
        std::vector<CastTask> tasks;
        for (const auto& piece : DrawPieces(draw)) {
          const bool zeros = draw.OneIn(4);
          const auto task = [&](ArrayPairs::Side side) {
            const void* source = zeros ? nullptr : arrays.At(side, 0, piece.first, from);
            return CastTask{source, piece.second, arrays.At(side, 1, piece.first, to), to, from};
          };
          RunOnCpu(task(ArrayPairs::kHost));
          tasks.push_back(task(ArrayPairs::kDevice));
        }
        arrays.bench.stream().Cast(tasks);
        arrays.ExpectSameBits();
      }
    }
  });
}

TEST_P(DeviceTest, SumAddsHalvesInFloat) {
  Run([](Device& device) {
    for (const int count : {9'000, 9'001}) {
      Workbench bench(device);
      std::vector<BFloat16> parts;
      std::vector<float> expected(count);
      for (const float value : Draw(count).Normals(int64_t{3} * count)) {
        expected[parts.size() % count] += static_cast<float>(BFloat16::From(value));
        parts.push_back(BFloat16::From(value));
      }
      const std::span<float> sums = bench.Upload(std::vector<float>(count, 7));
      bench.stream().Sum({bench.Upload(parts).data(), 3, DType::kBFloat16, count, sums.data()});
      EXPECT_TRUE(bench.Read(sums) == expected);
    }
  });
}

TEST_P(DeviceTest, RowsAreCopiedAndTheHostTakesItsTurn) {
  Run([](Device& device) {
    Workbench bench(device);
    const std::span<char> source = bench.Upload(std::vector{'a', 'b', '-', 'c', 'd', '-'});
    const auto target = Must(device.AllocateStaging(4));
    std::string seen;
    bench.stream().Idle(kDelay);
    bench.stream().CopyRows({std::as_bytes(source).data(), 3, target->as<std::byte>(), 2, 2, 2});
    bench.stream().RunOnHost([&] { seen.assign(target->as<char>(), 4); });
    bench.stream().Drain();
    EXPECT_EQ(seen, "abcd");
  });
}

TEST_P(DeviceTest, CompareFindsOneBit) {
  Run([](Device& device) {
    Workbench bench(device);
    const std::vector<uint64_t> words(9'001, 5);
    const auto first = bench.Upload(words);
    const auto flags = bench.Upload(std::vector<int32_t>(5));
    std::vector<CompareTask> tasks = {{first.data(), bench.Upload(words).data(), 9'001, &flags[0]}};
    for (const int at : {0, 4'097, 8'999, 9'000}) {
      std::vector<uint64_t> other = words;
      other[at] ^= uint64_t{1} << at % 64;
      tasks.push_back({first.data(), bench.Upload(other).data(), 9'001, &flags[tasks.size()]});
    }
    bench.stream().Compare(tasks);
    EXPECT_EQ(bench.Read(flags), std::vector({0, 1, 1, 1, 1}));
  });
}

TEST_P(DeviceTest, UpdateHasTheBitsOfTheCpu) {
  const std::vector<Rule> rules = {
      Must(MakeRule("sgd", Options({{"lr", 0.1}}), {})),
      Must(MakeRule("sgd", Options({{"momentum", 0.9}, {"nesterov", 1}, {"weight_decay", 1}}), {})),
      Must(MakeRule("adamw", Options({{"lr", 0.1}}), {})),
      Must(MakeRule("adam", Options({{"amsgrad", 1}, {"maximize", 1}, {"weight_decay", 1}}), {})),
      Must(MakeRule("adamax", Options({{"weight_decay", 1}}), {})),
      Must(MakeRule("adagrad", Options({{"initial_accumulator_value", 1}}), {})),
      Must(MakeRule("rmsprop", Options({{"momentum", 0.5}}), {})),
      Must(MakeRule("rmsprop", Options({{"momentum", 0.5}, {"centered", 1}}), {}))};
  Run([&](Device& device) {
    for (const DType dtype : kFloatTypes) {
      Draw draw(2);
      ArrayPairs arrays{Workbench(device)};
      arrays.Add(DrawValues(draw, DType::kFloat32));
      arrays.Add(DrawValues(draw, dtype));
      for (int i = 0; i <= kMaxMoments; ++i)
        arrays.Add(std::vector<std::byte>(kElements * size_t{4}));
      std::array<std::vector<UpdateTask>, 2> tasks;
      for (const auto& [start, count] : DrawPieces(draw)) {
        const Rule& rule = rules[start == 0 ? 2 : draw.Between(0, 7)];
        const float scale = draw.OneIn(5) ? 0 : 0.3F;
        for (const ArrayPairs::Side side : {ArrayPairs::kHost, ArrayPairs::kDevice}) {
          float* master = dtype == DType::kFloat32 ? nullptr : arrays.At(side, 2, start);
          tasks[side].push_back(
              {rule,
               count,
               arrays.At(side, 0, start),
               scale,
               dtype,
               arrays.At(side, 1, start, dtype),
               master,
               {arrays.At(side, 3, start), arrays.At(side, 4, start), arrays.At(side, 5, start)}});
        }
      }
      for (int step = 0; step < 3; ++step) {
        for (const UpdateTask& task : tasks[ArrayPairs::kHost]) RunOnCpu(task);
        arrays.bench.stream().Update(tasks[ArrayPairs::kDevice]);
      }
      arrays.ExpectSameBits();
    }
  });
}

TEST_P(DeviceTest, SumsOfSquaresAreExactAndShowAnOverflow) {
  Run([](Device& device) {
    Draw draw(3);
    Workbench bench(device);
    const auto pieces = DrawPieces(draw);
    for (const float odd : {0x1p100F, INFINITY}) {
      std::vector<float> values = draw.Wholes(kElements);
      values[5000] = odd;
      const std::span<float> there = bench.Upload(values);
      const std::span<double> sums = bench.Upload(std::vector<double>(pieces.size(), -1));
      std::vector<FoldTask> tasks;
      std::vector<double> expected;
      for (const auto& [start, count] : pieces) {
        tasks.push_back({&there[start], count, &sums[tasks.size()]});
        double& sum = expected.emplace_back();
        for (int i = start; i < start + count; ++i) sum += std::pow<double>(values[i], 2);
      }
      bench.stream().Fold(tasks);
      EXPECT_EQ(bench.Read(sums), expected);
    }
  });
}

TEST_P(DeviceTest, EveryKindOfFoldHasItsValue) {
  Run([](Device& device) {
    Workbench bench(device);
    std::vector<float> values(kElements, 0);
    values[3] = 5;
    values[4097] = -7;
    values.back() = 1;
    const std::span<float> there = bench.Upload(values);
    const std::span<double> results = bench.Upload(std::vector<double>(6));
    std::vector<FoldTask> tasks;
    for (const FoldKind kind : {FoldKind::kSquares, FoldKind::kSum, FoldKind::kMagnitudes,
                                FoldKind::kNonzeros, FoldKind::kMax, FoldKind::kMaxOfNegated}) {
      tasks.push_back({there.data(), kElements, &results[tasks.size()], kind});
    }
    bench.stream().Fold(tasks);
    EXPECT_EQ(bench.Read(results), (std::vector<double>{75, -1, 13, 3, 5, 7}));
  });
}

TEST_P(DeviceTest, AStreamWaitsForAnothersEvent) {
  Run([](Device& device) {
    Workbench writer(device);
    Workbench reader(device);
    const auto buffer = Must(device.Allocate(4));
    writer.stream().Idle(kDelay);
    const std::span<int> value = writer.Write(std::vector{7}, buffer->as<int>());
    const std::shared_ptr<Event> written = writer.stream().Record();
    reader.stream().Wait(written);
    EXPECT_EQ(reader.Read(value)[0], 7);
    EXPECT_TRUE(written->Reached());
    writer.stream().Drain();
  });
}

TEST_P(DeviceTest, ASpanCoversItsWork) {
  Run([](Device& device) {
    const std::unique_ptr<Stream> stream = device.NewStream();
    Span span;
    stream->BeginSpan();
    stream->Idle(kDelay);
    stream->EndSpan([&](const Span& ended) { span = ended; });
    stream->Drain();
    EXPECT_GE(absl::Nanoseconds(span.end_ns - span.start_ns), kDelay * 0.9);
    EXPECT_LE(span.end_ns, NowNs());
  });
}

// Member 0 is a worker and member 1 its trainer. Each in turn writes, marks that and tells of it.
TEST_P(DeviceTest, TwoProcessesShareMemoryAndFences) {
  RunOn(GetParam(), 2, [](Member& member) {
    Device& device = *member.device;
    const int64_t bytes = std::ssize(member.arena->bytes());
    std::unique_ptr<Fences> fences;
    char carrier = 0;
    if (member.self == 0) {
      fences = Must(device.NewFences(2, /*exported=*/true));
      const LocalListener listener = Must(LocalListener::Create());
      EXPECT_OK(member.Put("fences", fences ? Must(fences->Export()) : ""));
      EXPECT_OK(member.Put("socket", listener.name()));
      EXPECT_OK(Must(listener.Accept(absl::Seconds(60), Interrupt()))
                    .Send(BytesOf(carrier), member.arena->Export()));
    } else {
      const LocalSocket socket = Must(LocalSocket::Connect(Must(member.Get("socket"))));
      member.arena =
          Must(device.Import(Must(socket.Receive(BytesOf(carrier), absl::Seconds(60), Interrupt())),
                             bytes, Mapping::Access::kReadWrite));
      fences = Must(device.ImportFences(Must(member.Get("fences"))));
    }
    Workbench bench(device, device.BorrowStream(nullptr));
    const std::span<int> last(member.arena->as<int>() + bytes / 4 - 1, 1);
    for (int turn = 0; turn < 4; ++turn) {
      const int fence = turn % 2;
      if (fence == member.self) {
        bench.stream().Idle(kDelay);
        bench.Write(std::vector{turn + 1}, last.data());
        if (fences) fences->Record(fence, bench.stream());
      }
      member.Barrier();
      if (fence != member.self) {
        if (fences && member.self == 1) fences->Wait(fence, bench.stream());
        for (Backoff backoff; fences && member.self == 0 && !fences->Reached(fence);)
          backoff.Pause();
        EXPECT_EQ(bench.Read(last)[0], turn + 1);
      }
      member.Barrier();
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Contract, DeviceTest, testing::ValuesIn(AllPlatforms()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace shardkeep
