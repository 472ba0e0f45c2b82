#include "client/internal/trainer_arena.h"

#include <unistd.h>

#include "common/net/local_socket.h"

namespace shardkeep {
namespace {

absl::StatusOr<SharedArena> Import(Device& device, const v1::Opened& opened) {
  SK_ASSIGN_OR_RETURN(const LocalSocket socket, LocalSocket::Connect(opened.arena_socket()));
  char carrier = 0;
  SK_ASSIGN_OR_RETURN(FileDescriptor descriptor,
                      socket.Receive(BytesOf(carrier), absl::Seconds(30), Interrupt()));
  SharedArena arena;
  SK_ASSIGN_OR_RETURN(arena.buffer, device.Import(std::move(descriptor), opened.arena_bytes(),
                                                  Mapping::Access::kReadWrite));
  SK_ASSIGN_OR_RETURN(arena.fences, device.ImportFences(opened.fences()));
  return arena;
}

}  // namespace

absl::StatusOr<std::shared_ptr<TrainerArena>> TrainerArena::Attach(
    std::shared_ptr<Connection> connection, const v1::Opened& opened, void* stream) {
  Handoff* const handoff = connection->handoff();
  auto shared = handoff != nullptr ? handoff->Take(opened.handoff_key())
                                   : Import(connection->device(), opened);
  SK_RETURN_IF_ERROR(WithContext(
      "cannot map the arena; a trainer must share its worker's host, network namespace and user",
      shared.status()));
  // A forked child has neither the GPU nor the threads that the destructor would wait for.
  const auto destroy = [parent = getpid()](const TrainerArena* arena) {
    if (getpid() == parent) delete arena;
  };
  std::shared_ptr<TrainerArena> arena(
      new TrainerArena(std::move(connection), *std::move(shared), stream), destroy);
  SK_ASSIGN_OR_RETURN(HostBridge bridge, HostBridge::Create(arena->device(), *arena->stream_));
  arena->bridge_.emplace(std::move(bridge));
  return arena;
}

TrainerArena::TrainerArena(std::shared_ptr<Connection> connection, SharedArena shared, void* stream)
    : connection_(std::move(connection)),
      shared_(std::move(shared)),
      stream_(device().BorrowStream(stream)) {}

absl::StatusOr<std::shared_ptr<const void>> TrainerArena::Spill(std::span<const std::byte> source) {
  std::shared_ptr<Buffer> copy;
  if (const auto spare = spares_->extract(source.size())) {
    copy = spare.mapped();
  } else {
    auto fresh = device().AllocateStaging(std::ssize(source));
    SK_RETURN_IF_ERROR(
        WithContext("a peer is late, and the host has no room for the gradients that wait for it",
                    fresh.status()));
    copy = *std::move(fresh);
  }
  stream_->Copy(source, copy->as<std::byte>());
  return std::shared_ptr<const void>(copy->as<std::byte>(), [copy, spares = spares_](const void*) {
    spares->emplace(copy->bytes().size(), copy);
  });
}

void TrainerArena::ReleaseSpilled() {
  if (spares_->empty()) return;
  stream_->Drain();
  spares_->clear();
  device().ReleaseStaging();
}

void TrainerArena::Publish(int fence) {
  if (shared_.fences) shared_.fences->Record(fence, *stream_);
}

void TrainerArena::Follow(int fence) {
  stream_->BeginSpan();
  shared_.fences->Wait(fence, *stream_);
  stream_->EndSpan([this](const Span& span) { connection_->NoteWait(span.start_ns, span.end_ns); });
}

}  // namespace shardkeep
