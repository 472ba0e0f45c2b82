#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/net/address.h"

class CivetServer;

namespace shardkeep {

// Answers GET for a few fixed paths, until it is destroyed.
class HttpServer {
 public:
  struct Page {
    std::string body;
    const char* type = "text/plain; version=0.0.4; charset=utf-8";  // As Prometheus wants it.
    int status = 200;
  };
  // By path. They are called on the server's threads.
  using Pages = std::map<std::string, std::function<Page()>>;

  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Address& address, Pages pages);
  ~HttpServer();

  // With the port that it really has.
  const Address& address() const { return address_; }

 private:
  class Handler;
  HttpServer();

  Address address_;
  std::unique_ptr<Handler> handler_;
  std::unique_ptr<CivetServer> server_;
};

}  // namespace shardkeep
