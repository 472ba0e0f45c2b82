#include "client/internal/resharder.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "common/sharding/transfer_plan.h"
#include "common/status.h"

namespace shardkeep {
namespace {

using Moves = std::vector<TransferPlan::Move>;

// A box of a tensor, and the memory that holds its elements in row-major order.
struct BoxData {
  Box box;
  std::byte* data;
};

Box PieceOf(const Distribution& distribution, int rank, const std::vector<int64_t>& shape) {
  const auto place = std::ranges::find(distribution.ranks, rank) - distribution.ranks.begin();
  if (place == std::ssize(distribution.ranks)) return Box::Of({0});
  return distribution.PieceAt(static_cast<int>(place), shape);
}

absl::Status Check(const Resharding& resharding, int world_size) {
  if (!resharding.objection.empty()) return Invalid(resharding.objection);
  SK_RETURN_IF_ERROR(ValidateTensor({"", resharding.shape, resharding.dtype, false}));
  const auto dimensions = static_cast<int>(resharding.shape.size());
  SK_RETURN_IF_ERROR(resharding.source.Validate(dimensions, world_size));
  SK_RETURN_IF_ERROR(resharding.target.Validate(dimensions, world_size));
  if (resharding.dtype == DType::kByte && resharding.source.CountOf(Spread::Kind::kPartial) > 1) {
    return Invalid("bytes cannot be summed. Give the tensor's floating-point type.");
  }
  return absl::OkStatus();
}

std::string Describe(const Resharding& resharding) {
  return absl::StrCat("[", absl::StrJoin(resharding.shape, ", "), "] of ", NameOf(resharding.dtype),
                      resharding.remark, ", from ", resharding.source.ToString(), " to ",
                      resharding.target.ToString());
}

// Merges copies of equally long and evenly spaced rows into one strided copy.
class RowCopier {
 public:
  explicit RowCopier(Stream& stream) : stream_(stream) {}
  RowCopier(const RowCopier&) = delete;
  ~RowCopier() { Flush(); }

  void Copy(const std::byte* source, std::byte* target, int64_t bytes) {
    if (rows_.rows == 1 && bytes == rows_.row_bytes) {
      rows_.source_pitch = std::max<int64_t>(source - rows_.source, bytes);
      rows_.target_pitch = std::max<int64_t>(target - rows_.target, bytes);
    }
    if (rows_.rows == 0 || bytes != rows_.row_bytes ||
        source - rows_.source != rows_.rows * rows_.source_pitch ||
        target - rows_.target != rows_.rows * rows_.target_pitch) {
      Flush();
      rows_ = {source, bytes, target, bytes, bytes, 0};
    }
    ++rows_.rows;
  }

 private:
  void Flush() {
    if (rows_.rows > 0) stream_.CopyRows(rows_);
  }

  Stream& stream_;
  RowsTask rows_{};
};

// Copies or adds the elements of one move to a piece, in as few launches as it can.
class Placer {
 public:
  // With `adds`, the target is float32.
  Placer(Stream& stream, DType dtype, const BoxData& target, bool adds)
      : stream_(stream), dtype_(dtype), target_(target), adds_(adds), copier_(stream) {}
  Placer(const Placer&) = delete;
  ~Placer() {
    if (adds_) stream_.Accumulate(std::move(additions_));
  }

  // `values` are the elements of `box` from `begin` to `end`.
  void Put(const std::byte* values, const Box& box, int64_t begin, int64_t end) {
    const int64_t width = SizeOf(dtype_);
    for (const Box::Run& run : box.RunsIn(target_.box, begin, end)) {
      const std::byte* const first = values + (run.inner - begin) * width;
      if (adds_) {
        additions_.push_back({.target = reinterpret_cast<float*>(target_.data) + run.outer,
                              .count = run.count,
                              .scale = 1,
                              .addend = first,
                              .addend_dtype = dtype_});
      } else {
        copier_.Copy(first, target_.data + run.outer * width, run.count * width);
      }
    }
  }

 private:
  Stream& stream_;
  const DType dtype_;
  const BoxData& target_;
  const bool adds_;
  RowCopier copier_;
  std::vector<AccumulateTask> additions_;
};

// Does one rank's work in one resharding. Two ranks exchange the elements of their moves one after
// another, in as many rounds as it takes to get them through a lane.
class Transfer {
 public:
  Transfer(const Resharding& resharding, const std::vector<int>& group, int rank,
           ReshardChannel& channel, Stream& stream)
      : dtype_(resharding.dtype),
        width_(SizeOf(dtype_)),
        group_(group),
        rank_(rank),
        channel_(channel),
        stream_(stream),
        description_(Describe(resharding)) {}

  // With `adds`, the target is float32.
  absl::Status Run(const Moves& moves, const BoxData& source, const BoxData& target, bool adds) {
    std::map<std::pair<int, int>, int64_t> elements;
    int64_t longest = description_.empty() ? 0 : 1;  // The first round also compares the calls.
    for (const auto& [from, to, box] : moves) {
      if (from != to) longest = std::max(longest, elements[{from, to}] += box.elements());
      if (from != rank_ || to != rank_) continue;
      Placer placer(stream_, dtype_, target, adds);
      for (const Box::Run& run : box.RunsIn(source.box, 0, box.elements())) {
        placer.Put(source.data + run.outer * width_, box, run.inner, run.inner + run.count);
      }
    }
    for (int64_t start = 0; start < longest; start += channel_.lane_bytes() / width_) {
      SK_RETURN_IF_ERROR(Round(moves, start, source, target, adds));
    }
    return absl::OkStatus();
  }

 private:
  // The elements of a move that a round carries, and their offset in its lane.
  struct Segment {
    const Box& box;
    int member;
    int64_t begin;
    int64_t end;
    int64_t offset;
  };

  // Returns the segments of the round that begins at element `start`, and adds their sizes to
  // `bytes`, which is indexed by member.
  std::vector<Segment> SegmentsOf(const Moves& moves, bool outgoing, int64_t start,
                                  std::vector<int64_t>& bytes) const {
    std::vector<Segment> segments;
    std::vector<int64_t> passed(group_.size());
    for (const auto& [from, to, box] : moves) {
      if (from == to || (outgoing ? from : to) != rank_) continue;
      const auto member = std::ranges::lower_bound(group_, outgoing ? to : from) - group_.begin();
      const int64_t begin = std::max<int64_t>(start - passed[member], 0);
      const int64_t end =
          std::min(start + channel_.lane_bytes() / width_ - passed[member], box.elements());
      passed[member] += box.elements();
      if (begin >= end) continue;
      segments.push_back({box, static_cast<int>(member), begin, end, bytes[member]});
      bytes[member] += (end - begin) * width_;
    }
    return segments;
  }

  absl::Status Round(const Moves& moves, int64_t start, const BoxData& source,
                     const BoxData& target, bool adds) {
    std::vector<int64_t> outgoing(group_.size());
    std::vector<int64_t> incoming(group_.size());
    for (const Segment& segment : SegmentsOf(moves, /*outgoing=*/true, start, outgoing)) {
      std::byte* const lane = channel_.outgoing(segment.member) + segment.offset;
      RowCopier copier(stream_);
      for (const Box::Run& run : segment.box.RunsIn(source.box, segment.begin, segment.end)) {
        copier.Copy(source.data + run.outer * width_, lane + (run.inner - segment.begin) * width_,
                    run.count * width_);
      }
    }
    const std::vector<Segment> arriving = SegmentsOf(moves, /*outgoing=*/false, start, incoming);
    stream_.Drain();
    SK_RETURN_IF_ERROR(channel_.Swap(outgoing, incoming, std::exchange(description_, ""), ""));
    for (const Segment& segment : arriving) {
      Placer(stream_, dtype_, target, adds)
          .Put(channel_.incoming(segment.member) + segment.offset, segment.box, segment.begin,
               segment.end);
    }
    return absl::OkStatus();
  }

  const DType dtype_;
  const int64_t width_;
  const std::vector<int>& group_;
  const int rank_;
  ReshardChannel& channel_;
  Stream& stream_;
  std::string description_;  // Empty once it has been sent.
};

absl::Status Execute(const Resharding& resharding, const std::vector<int>& group,
                     Connection& connection, ReshardChannel& channel, const BoxData& source,
                     const BoxData& target, void* handle) {
  const int rank = connection.place().rank;
  const auto plan = TransferPlan::Make(resharding.shape, resharding.source, resharding.target);
  const int64_t elements = target.box.elements();
  const bool adds = plan.adders.contains(rank) && elements > 0;
  // Sums are taken in a buffer that starts as zeros. That also serves to clear a partial piece.
  std::unique_ptr<Buffer> zeros;
  if (adds || (resharding.target.CountOf(Spread::Kind::kPartial) > 1 && elements > 0)) {
    SK_ASSIGN_OR_RETURN(zeros, connection.device().Allocate(elements * int64_t{sizeof(float)}));
  }
  const std::unique_ptr<Stream> stream = connection.device().BorrowStream(handle);
  const auto copy_buffer = [&] {
    stream->Copy(zeros->bytes().first(elements * SizeOf(resharding.dtype)), target.data);
  };
  if (zeros && !adds) copy_buffer();
  Transfer transfer(resharding, group, rank, channel, *stream);
  SK_RETURN_IF_ERROR(transfer.Run(
      plan.deliveries, source, adds ? BoxData{target.box, zeros->as<std::byte>()} : target, adds));
  if (adds && resharding.dtype == DType::kFloat32) {
    copy_buffer();
  } else if (adds) {
    stream->Cast({{zeros->as<float>(), elements, target.data, resharding.dtype}});
  }
  SK_RETURN_IF_ERROR(transfer.Run(plan.relays, target, target, /*adds=*/false));
  stream->Drain();
  return connection.device().Poll();
}

}  // namespace

absl::Status Resharder::Run(const std::shared_ptr<Connection>& connection,
                            const Resharding& resharding, const void* source, void* target,
                            void* stream) {
  const auto [rank, world_size, generation] = connection->place();
  absl::Status checked = Check(resharding, world_size);
  std::set<int> ranks(resharding.source.ranks.begin(), resharding.source.ranks.end());
  ranks.insert(resharding.target.ranks.begin(), resharding.target.ranks.end());
  if (!ranks.contains(rank) || *ranks.begin() < 0 || *ranks.rbegin() >= world_size) return checked;

  const std::vector<int> group(ranks.begin(), ranks.end());
  std::unique_ptr<ReshardChannel>& channel = channels_[group];
  if (!channel || channel->broken()) {
    channel = nullptr;
    SK_ASSIGN_OR_RETURN(channel, ReshardChannel::Open(connection, group));
  }
  if (checked.ok()) {
    const BoxData from{PieceOf(resharding.source, rank, resharding.shape),
                       static_cast<std::byte*>(const_cast<void*>(source))};
    const BoxData to{PieceOf(resharding.target, rank, resharding.shape),
                     static_cast<std::byte*>(target)};
    const auto lacks = [](const BoxData& piece) { return piece.box.elements() > 0 && !piece.data; };
    if (!lacks(from) && !lacks(to)) {
      return Execute(resharding, group, *connection, *channel, from, to, stream);
    }
    checked = Invalid("a piece that is not empty needs memory.");
  }
  // Send the error as an objection, or the other ranks would be left waiting.
  return channel->Swap({}, {}, Describe(resharding), std::string(checked.message()));
}

}  // namespace shardkeep
