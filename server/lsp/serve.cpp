#include "server/lsp/serve.h"

#include <cstdio>

namespace shardlens {

int serve() {
  std::fputs("shardlens: this build has no language server\n", stderr);
  return 2;
}

}  // namespace shardlens
