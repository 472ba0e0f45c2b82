#include "common/net/http_server.h"

#include <civetweb.h>

#include <array>
#include <thread>

#include "absl/time/clock.h"
#include "common/status.h"

namespace shardkeep {
namespace {

// Returns the HTTP status, or zero to let civetweb refuse the request.
int ServePage(mg_connection* connection, void* server_pages) {
  const mg_request_info& request = *mg_get_request_info(connection);
  if (absl::string_view(request.request_method) != "GET") return 0;
  const auto& pages = *static_cast<const HttpServer::Pages*>(server_pages);
  const auto found = pages.find(request.local_uri);
  const auto page = found == pages.end()
                        ? HttpServer::Page{.body = "Try /metrics.\n", .status = 404}
                        : found->second();
  const std::string response = absl::StrCat(
      "HTTP/1.1 ", page.status, " ", mg_get_response_code_text(connection, page.status),
      "\r\nContent-Type: ", page.type, "\r\nContent-Length: ", page.body.size(),
      "\r\nConnection: close\r\n\r\n", page.body);
  mg_write(connection, response.data(), response.size());
  return page.status;
}

}  // namespace

HttpServer::~HttpServer() {
  if (server_ == nullptr) return;
  // civetweb notices that it should stop only every two seconds, or when a client connects.
  const std::jthread waker([this](const std::stop_token& stopped) {
    for (; !stopped.stop_requested(); absl::SleepFor(absl::Milliseconds(5))) WakeServer(address_);
  });
  mg_stop(server_);
}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Address& address, Pages pages) {
  SK_RETURN_IF_ERROR(ProbePort(address).status());
  // Only with this prefix does the wildcard address of IPv6 accept IPv4 too.
  const std::string ports =
      address.host == "::" ? absl::StrCat("+", address.port) : address.ToString();
  std::array<const char*, 7> options = {"listening_ports",    ports.c_str(), "num_threads", "2",
                                        "request_timeout_ms", "2000",        nullptr};
  const mg_callbacks no_callbacks{};
  std::unique_ptr<HttpServer> server(new HttpServer(std::move(pages)));
  server->server_ = mg_start(&no_callbacks, nullptr, options.data());
  mg_server_port bound{};
  if (server->server_ == nullptr || mg_get_server_ports(server->server_, 1, &bound) != 1) {
    return Unavailable("cannot serve metrics on ", address.ToString(), ". Choose another port.");
  }
  server->address_ = {address.host, bound.port};
  mg_set_request_handler(server->server_, "**", ServePage, &server->pages_);
  return server;
}

}  // namespace shardkeep
