#include "server/cli/command.h"

namespace shardlens::cli {
namespace {

class ServeCommand : public Command {
 public:
  explicit ServeCommand(int (*serve)()) : serve_(serve) {}

  Syntax syntax() override {
    return {.name = "serve",
            .summary = "Speak the Language Server Protocol on stdin and stdout; editors start this",
            .examples = {"shardlens serve"}};
  }

  ExitStatus run() override { return static_cast<ExitStatus>(serve_()); }

 private:
  int (*serve_)();
};

}  // namespace

std::unique_ptr<Command> serve_command(int (*serve)()) {
  return std::make_unique<ServeCommand>(serve);
}

}  // namespace shardlens::cli
