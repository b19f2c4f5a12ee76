#include "server/cli/command_line.h"
#include "server/lsp/serve.h"

int main(int argc, char** argv) {
  return shardlens::cli::run_command_line({argv + 1, argv + argc}, shardlens::serve);
}
