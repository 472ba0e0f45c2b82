// An object store has no folders of its own: one exists while some object's name begins with it.
#include "common/checkpoint/files.h"
#include "common/checkpoint/store_client.h"

namespace shardkeep {
namespace {

class Upload final : public Storage::Sink {
 public:
  explicit Upload(StoreClient client) : client_(std::move(client)) {}

  absl::Status Append(std::span<const std::byte> bytes) override {
    constexpr size_t kBytesPerCall = 8 << 20;
    for (size_t at = 0; at < bytes.size(); at += kBytesPerCall) {
      const auto part = bytes.subspan(at, std::min(kBytesPerCall, bytes.size() - at));
      SK_RETURN_IF_ERROR(client_.Call("append", {}, part).status());
    }
    return absl::OkStatus();
  }
  absl::Status Finish() override { return client_.Call("finish").status(); }

 private:
  StoreClient client_;
};

class ObjectStore final : public Storage {
 public:
  absl::StatusOr<Attributes> Describe(const Path& file) override {
    SK_ASSIGN_OR_RETURN(const nlohmann::json result, Call(file, "describe"));
    return Attributes{result["bytes"], absl::FromUnixMillis(result["unix_ms"])};
  }

  absl::Status Read(const Path& file, int64_t offset, std::span<std::byte> target) override {
    SK_ASSIGN_OR_RETURN(StoreClient client, StoreClient::Connect(file));
    return client.Call("read", {offset, target.size()}, {}, target).status();
  }

  absl::StatusOr<std::vector<FolderEntry>> List(const Path& folder) override {
    using std::filesystem::file_type;
    SK_ASSIGN_OR_RETURN(const nlohmann::json result, Call(folder, "entries"));
    std::vector<FolderEntry> entries;
    for (const nlohmann::json& entry : result) {
      const bool is_folder = entry["is_folder"];
      entries.push_back({entry["name"], is_folder ? file_type::directory : file_type::regular});
    }
    return entries;
  }

  absl::StatusOr<std::unique_ptr<Sink>> Create(const Path& file) override {
    SK_ASSIGN_OR_RETURN(StoreClient client, StoreClient::Connect(file));
    SK_RETURN_IF_ERROR(client.Call("create").status());
    return std::make_unique<Upload>(std::move(client));
  }

  absl::Status MakeMarker(const Path& file, absl::string_view note) override {
    SK_ASSIGN_OR_RETURN(StoreClient client, StoreClient::Connect(file));
    return client.Call("put", {}, std::as_bytes(std::span(note))).status();
  }
  absl::Status Touch(const Path& file) override { return Call(file, "touch").status(); }
  absl::Status Remove(const Path& file) override { return Call(file, "remove").status(); }

  absl::Status MakeFolder(const Path& folder) override {
    absl::Status listed = List(folder).status();
    if (absl::IsNotFound(listed)) return absl::OkStatus();
    if (absl::IsUnavailable(listed)) return listed;
    return absl::AlreadyExistsError(folder.string() + " exists");
  }
  absl::Status EnsureFolder(const Path& /*folder*/) override { return absl::OkStatus(); }
  absl::Status SyncFolder(const Path& /*folder*/) override { return absl::OkStatus(); }
  bool RemoveIfEmpty(const Path& folder) override {
    if (!absl::IsNotFound(List(folder).status())) return false;
    Call(folder, "abort_uploads").IgnoreError();  // The user may lack the permission.
    return true;
  }

 private:
  static absl::StatusOr<nlohmann::json> Call(const Path& path, absl::string_view name) {
    SK_ASSIGN_OR_RETURN(StoreClient client, StoreClient::Connect(path));
    return client.Call(name);
  }
};

}  // namespace

Storage& ObjectStorage() {
  static auto* const storage = new ObjectStore;
  return *storage;
}

}  // namespace shardkeep
