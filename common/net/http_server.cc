#include "common/net/http_server.h"

#include <CivetServer.h>

#include <thread>

#include "absl/time/clock.h"
#include "common/status.h"

namespace shardkeep {

class HttpServer::Handler final : public CivetHandler {
 public:
  explicit Handler(Pages pages) : pages_(std::move(pages)) {}

  using CivetHandler::handleGet;
  bool handleGet(CivetServer* /*server*/, mg_connection* connection) override {
    const auto found = pages_.find(mg_get_request_info(connection)->local_uri);
    const Page page =
        found == pages_.end() ? Page{.body = "Try /metrics.\n", .status = 404} : found->second();
    const std::string response = absl::StrCat(
        "HTTP/1.1 ", page.status, " ", mg_get_response_code_text(connection, page.status),
        "\r\nContent-Type: ", page.type, "\r\nContent-Length: ", page.body.size(),
        "\r\nConnection: close\r\n\r\n", page.body);
    mg_write(connection, response.data(), response.size());
    return true;
  }

 private:
  const Pages pages_;
};

HttpServer::HttpServer() = default;

HttpServer::~HttpServer() {
  if (!server_) return;
  // It looks for a request to stop only every two seconds, or when a client calls.
  const std::jthread knocker([this](const std::stop_token& stopped) {
    for (; !stopped.stop_requested(); absl::SleepFor(absl::Milliseconds(5))) Knock(address_);
  });
  server_ = nullptr;
}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Address& address, Pages pages) {
  SK_RETURN_IF_ERROR(ProbePort(address).status());
  std::unique_ptr<HttpServer> server(new HttpServer());
  server->handler_ = std::make_unique<Handler>(std::move(pages));
  // Only with this prefix does the wildcard of IPv6 take IPv4 too.
  const std::string ports =
      address.host == "::" ? absl::StrCat("+", address.port) : address.ToString();
  try {
    server->server_ = std::make_unique<CivetServer>(std::vector<std::string>{
        "listening_ports", ports, "num_threads", "2", "request_timeout_ms", "2000"});
  } catch (const CivetException& error) {
    return Unavailable("cannot serve metrics on ", address.ToString(), ": ", error.what());
  }
  server->server_->addHandler("**", server->handler_.get());
  server->address_ = {address.host, server->server_->getListeningPorts().front()};
  return server;
}

}  // namespace shardkeep
