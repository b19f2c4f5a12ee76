#include "server/lsp/serve.h"

#include <cerrno>
#include <csignal>
#include <cstddef>
#include <exception>
#include <memory>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <poll.h>
#include <unistd.h>

#include "server/lsp/server.h"

namespace shardlens {
namespace {

/// A slow analysis must hold up neither the hovers of a newer trace nor a graph.
constexpr int kBackgroundThreads = 3;
constexpr std::size_t kReadBytes = std::size_t{64} << 10U;

/// Editors hand over pipes or sockets, blocking or not, and share them with their other ends. So
/// they are read and written as they are, and their flags are left alone.
bool should_retry(int descriptor, short event) {
  if (errno != EAGAIN) return errno == EINTR;
  pollfd waited{.fd = descriptor, .events = event};
  return poll(&waited, 1, -1) >= 0 || errno == EINTR;
}

bool write_all(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(STDOUT_FILENO, bytes.data(), bytes.size());
    if (written < 0 && !should_retry(STDOUT_FILENO, POLLOUT)) return false;
    if (written > 0) bytes.remove_prefix(written);
  }
  return true;
}

/// Returns at the end of the input.
void read_frames(const std::function<void(WireFrame)>& on_frame) {
  FrameDecoder decoder;
  std::vector<char> buffer(kReadBytes);
  while (true) {
    const ssize_t count = read(STDIN_FILENO, buffer.data(), buffer.size());
    if (count < 0 && should_retry(STDIN_FILENO, POLLIN)) continue;
    if (count <= 0) return;
    decoder.feed({buffer.data(), static_cast<std::size_t>(count)});
    while (std::optional<WireFrame> frame = decoder.next()) on_frame(std::move(*frame));
  }
}

void run_until_stopped(lsp::TaskLoop& loop, lsp::Server& server) {
  while (true) {
    try {
      return loop.run();
    } catch (const std::exception& error) {
      server.report_fault(error);
    }
  }
}

}  // namespace

int serve() {
  std::signal(SIGPIPE, SIG_IGN);
  // The reader may be blocked for ever, so it is not waited for. It shares the loops, and touches
  // the server only through tasks, which no longer run once the main loop has stopped.
  const auto loops = std::make_shared<lsp::Loops>();
  const auto write_message = [&](const std::string& body) {
    if (!write_all(encode_frame(body))) loops->main.stop();
  };
  lsp::Server server(*loops, write_message, lsp::scheduled_captures);

  std::thread([loops, &server] {
    read_frames([&](WireFrame frame) {
      loops->main.post([&server, frame = std::move(frame)] { server.receive(frame); });
    });
    loops->main.post([&main = loops->main] { main.stop(); });
  }).detach();
  std::vector<std::jthread> background;
  for (int i = 0; i < kBackgroundThreads; ++i) {
    background.emplace_back([loops] { loops->background.run(); });
  }

  run_until_stopped(loops->main, server);
  loops->background.stop();
  return server.exit_status();
}

}  // namespace shardlens
