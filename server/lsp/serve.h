#pragma once

namespace shardlens {

/// Speaks LSP on stdin and stdout until the client leaves. Returns the exit status: 0 if the client
/// asked for `shutdown` first, else 1.
int serve();

}  // namespace shardlens
