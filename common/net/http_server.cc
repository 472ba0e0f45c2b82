#include "common/net/http_server.h"

#include <sys/socket.h>

#include <array>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "common/status.h"

namespace shardkeep {
namespace {

using Page = HttpServer::Page;

constexpr size_t kLongestRequest = 16 << 10;
constexpr absl::Duration kExchangeTimeout = absl::Seconds(30);

Page PageFor(absl::string_view request, const HttpServer::Pages& pages) {
  const std::vector<absl::string_view> words =
      absl::StrSplit(request.substr(0, request.find('\n')), ' ');
  if (request.size() > kLongestRequest || words.size() != 3 ||
      !absl::StartsWith(words[2], "HTTP/1.")) {
    return {.body = "Send a short request in HTTP/1.\n", .status = 400};
  }
  if (words[0] != "GET") return {.body = "Only GET is served.\n", .status = 501};
  const auto found = pages.find(std::string(words[1].substr(0, words[1].find('?'))));
  return found == pages.end() ? Page{.body = "Try /metrics.\n", .status = 404} : found->second();
}

absl::string_view ReasonFor(int status) {
  switch (status) {
    case 200:
      return "OK";
    case 400:
      return "Bad Request";
    case 404:
      return "Not Found";
    case 501:
      return "Not Implemented";
    case 503:
      return "Service Unavailable";
    default:
      return "";
  }
}

// Reads one request, and writes its response.
class Exchange final : public Visit {
 public:
  explicit Exchange(const HttpServer::Pages& pages) : pages_(pages) {}

  Next Advance(FileDescriptor& socket) override {
    while (!HasRequest()) {
      std::array<char, 4096> part{};
      const ssize_t size = recv(socket.get(), part.data(), part.size(), 0);
      if (size <= 0) return size < 0 ? AfterError(Next::kRead) : Next::kDone;
      request_.append(part.data(), size);
    }
    if (response_.empty()) {
      const Page page = PageFor(request_, pages_);
      response_ = absl::StrCat(
          "HTTP/1.1 ", page.status, " ", ReasonFor(page.status), "\r\nContent-Type: ", page.type,
          "\r\nContent-Length: ", page.body.size(), "\r\nConnection: close\r\n\r\n", page.body);
    }
    while (sent_ < response_.size()) {
      const ssize_t size =
          send(socket.get(), &response_[sent_], response_.size() - sent_, MSG_NOSIGNAL);
      if (size < 0) return AfterError(Next::kWrite);
      sent_ += size;
    }
    shutdown(socket.get(), SHUT_WR);  // A forked child may have a copy of the socket.
    return Next::kDone;
  }

 private:
  bool HasRequest() const {
    return request_.size() > kLongestRequest || absl::StrContains(request_, "\n\r\n") ||
           absl::StrContains(request_, "\n\n");
  }

  Next AfterError(Next retry) const {
    const bool blocked = errno == EAGAIN;
    return blocked && !deadline_.passed() ? retry : Next::kDone;
  }

  const HttpServer::Pages& pages_;
  const Deadline deadline_{kExchangeTimeout};
  std::string request_;
  std::string response_;
  size_t sent_ = 0;
};

}  // namespace

HttpServer::HttpServer(ListeningPort port, Pages pages)
    : address_(port.address),
      pages_(std::move(pages)),
      listener_(std::move(port.sockets), Listener::Reserve::kUse,
                [this] { return std::make_unique<Exchange>(pages_); }) {}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Address& address, Pages pages) {
  SK_ASSIGN_OR_RETURN(ListeningPort port, ListenAt(address));
  return std::unique_ptr<HttpServer>(new HttpServer(std::move(port), std::move(pages)));
}

}  // namespace shardkeep
