#include "common/sharding/manifest.h"

#include "tests/support/expect.h"

namespace shardkeep {
namespace {

using Change = std::function<void(ModelSpec&)>;

ModelSpec Changed(const Change& change = [](ModelSpec&) {}) {
  ModelSpec spec{.tensors = {{"body.weight", {64, 8}}, {"head.weight", {500, 64}}}};
  change(spec);
  return spec;
}

TEST(Manifest, DisagreementNamesRanksTensorAndRemedy) {
  const ModelSpec other = Changed([](ModelSpec& spec) { spec.tensors[1].shape[0] = 512; });
  EXPECT_EQ(CheckAgreement(1, other, 0, Changed()).message(),
            "rank 1 disagrees with rank 0 on \"head.weight\": [512, 64] against [500, 64]. Build "
            "the same model on every rank.");
}

TEST(Manifest, EveryDifferenceIsFound) {
  const std::vector<std::pair<Change, std::string>> cases = {
      {[](auto& s) { s.tensors.pop_back(); }, "tensor 1: nothing against \"head.weight\""},
      {[](auto& s) { s.tensors[0].name = "x"; }, "tensor 0: \"x\" against \"body.weight\""},
      {[](auto& s) { s.tensors[0].dtype = DType::kFloat16; }, "float16 against float32"},
      {[](auto& s) { s.tensors[0].trainable = false; }, "frozen against trainable"},
      {[](auto& s) {
         s.tensors[0].strides = {1, 64};
       },
       "memory order"},
      {[](auto& s) { s.tensors[0].aliases = {"y"}; }, "tied to [y]"},
      {[](auto& s) { s.level = Level::kOs; }, "the level: os against os_g"},
      {[](auto& s) { s.bucket_cap = 0; }, "the bucket size"},
      {[](auto& s) { s.broadcast_groups = 2; }, "broadcast_groups"}};
  for (const auto& [change, text] : cases) {
    EXPECT_ERROR(CheckAgreement(1, Changed(change), 0, Changed()), text);
  }
}

TEST(Manifest, StridesThatMeanTheSameAgree) {
  const ModelSpec spelt = Changed([](ModelSpec& spec) { spec.tensors[0].strides = {8, 1}; });
  EXPECT_OK(Validate(spelt));
  EXPECT_OK(CheckAgreement(1, spelt, 0, Changed()));
}

TEST(Manifest, MalformedSpecsAreRefused) {
  const std::vector<std::pair<Change, std::string>> cases = {
      {[](auto& s) { s.tensors.clear(); }, "the number of tensors"},
      {[](auto& s) { s.name = "a\nb"; }, "a model's name"},
      {[](auto& s) { s.level = Level{9}; }, "is unknown"},
      {[](auto& s) { s.tensors[1].name = "body.weight"; }, "two tensors are named"},
      {[](auto& s) { s.tensors[0].shape = {-1}; }, "is negative"},
      {[](auto& s) {
         s.tensors[0].shape = {1 << 30, 1 << 30, 1 << 30};
       },
       "has more than"},
      {[](auto& s) {
         s.tensors[0].strides = {16, 1};
       },
       "leave gaps"},
      {[](auto& s) { s.tensors[0].strides = {1}; }, "one stride for each"},
      {[](auto& s) { s.tensors[0].dtype = DType{0}; }, "dtype is unknown"},
      {[](auto& s) { s.tensors[0].dtype = DType::kByte; }, "bytes cannot be trained"}};
  for (const auto& [change, text] : cases) EXPECT_ERROR(Validate(Changed(change)), text);
}

}  // namespace
}  // namespace shardkeep
