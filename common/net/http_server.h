#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/net/address.h"
#include "common/net/listener.h"

namespace shardkeep {

// Answers GET requests for a few fixed paths, one on each connection, until it is destroyed. Anyone
// may reach it, so it never waits for a caller, and reads nothing of a request but its first line.
class HttpServer {
 public:
  struct Page {
    std::string body;
    const char* type = "text/plain; version=0.0.4; charset=utf-8";  // As Prometheus wants it.
    int status = 200;
  };
  // The function that makes each path's page. They are called on the server's thread.
  using Pages = std::map<std::string, std::function<Page()>>;

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Address& address, Pages pages);

  // The address that it listens on, with port 0 replaced by the actual port.
  const Address& address() const { return address_; }

 private:
  HttpServer(ListeningPort port, Pages pages);

  const Address address_;
  const Pages pages_;
  Listener listener_;
};

}  // namespace shardkeep
