#include "tests/support/fake_gpu/world.h"

#include <gtest/gtest.h>

#include "absl/time/clock.h"

namespace shardkeep::fake {

bool Require(bool kept, absl::string_view rule) {
  if (!kept) ADD_FAILURE() << "a rule of CUDA or NCCL is broken: " << rule;
  return kept;
}

bool Process::Holds(const void* data, size_t bytes) const {
  const auto* begin = static_cast<const std::byte*>(data);
  auto after = memory.upper_bound(begin);
  if (bytes == 0 || after == memory.begin()) return bytes == 0;
  --after;
  return begin + bytes <= after->first + after->second;
}

World::World(Timing timing, int seed) : draw(seed), timing_(timing) {
  if (timing == Timing::kRandom) runner_ = std::jthread(std::bind_front(&World::RunByChance, this));
}

Process& World::NewProcess() {
  const std::lock_guard lock(mutex);
  Process& process = processes_.emplace_back();
  process.streams[nullptr] = std::make_shared<Queue>(Queue{&process});
  return process;
}

Mark World::Enqueue(Process& process, StreamHandle stream, Queue::Operation operation) {
  if (!Require(process.streams.contains(stream), "a stream must be of this process")) return {};
  const std::shared_ptr<Queue>& queue = process.streams[stream];
  Require(!queue->awaits_nccl, "a stream takes no work while an NCCL call on it is in progress");
  queue->operations.push_back(std::move(operation));
  return {queue, queue->done + queue->operations.size()};
}

bool World::Reach(const Mark& mark, bool urgent) {
  while (urgent && !mark.reached() && Step(*mark.queue, true)) {
  }
  return mark.reached();
}

bool World::Step(Queue& queue, bool urgent) {
  if (queue.visiting || queue.process->dead || queue.operations.empty()) return false;
  queue.visiting = true;
  const bool finished = queue.operations.front()(urgent);
  queue.visiting = false;
  if (!finished) return false;
  queue.operations.pop_front();
  ++queue.done;
  return true;
}

void World::RunByChance(const std::stop_token& stop) {
  for (; !stop.stop_requested(); absl::SleepFor(absl::Microseconds(20))) {
    const std::lock_guard lock(mutex);
    for (Process& process : processes_) {
      for (const auto& [handle, queue] : process.streams) {
        while (!queue->operations.empty() && !draw.OneIn(3) && Step(*queue, false)) {
        }
      }
    }
  }
}

}  // namespace shardkeep::fake
