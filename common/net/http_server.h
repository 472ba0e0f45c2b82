#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/net/address.h"

struct mg_context;

namespace shardkeep {

// Answers GET requests for a few fixed paths, until it is destroyed. Anyone may reach it, so it
// uses civetweb, which limits the size of a request and the number of waiting connections.
class HttpServer {
 public:
  struct Page {
    std::string body;
    const char* type = "text/plain; version=0.0.4; charset=utf-8";  // As Prometheus wants it.
    int status = 200;
  };
  // The function that makes each path's page. They are called on the server's threads.
  using Pages = std::map<std::string, std::function<Page()>>;

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Address& address, Pages pages);
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  // The address that it listens on, with port 0 replaced by the actual port.
  const Address& address() const { return address_; }

 private:
  explicit HttpServer(Pages pages) : pages_(std::move(pages)) {}

  Address address_;
  Pages pages_;
  mg_context* server_ = nullptr;
};

}  // namespace shardkeep
