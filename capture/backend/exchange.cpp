#include "backend/exchange.h"

namespace shardlens::backend {
namespace {

void check_alike(const at::Tensor& one, const at::Tensor& other) {
  TORCH_CHECK(one.numel() == other.numel() && one.scalar_type() == other.scalar_type(), one.numel(),
              " elements of ", one.scalar_type(), " meet ", other.numel(), " elements of ",
              other.scalar_type());
}

void deliver(const at::Tensor& sent, const at::Tensor& destination) {
  check_alike(sent, destination);
  destination.copy_(sent.reshape(destination.sizes()));
}

at::Tensor reduce_piece(const std::vector<Party>& parties, std::size_t piece,
                        const std::string& name) {
  const at::Tensor& first = parties.front().sends.at(piece);
  std::vector<at::Tensor> terms;
  for (const Party& party : parties) {
    check_alike(first, party.sends.at(piece));
    terms.push_back(party.sends[piece].reshape(first.sizes()));
  }
  return reduce(terms, name);
}

at::Tensor combine(const at::Tensor& one, const at::Tensor& other, const std::string& name) {
  if (name == "sum" || name == "avg") return one.add(other);
  if (name == "product") return one.mul(other);
  if (name == "max") return one.maximum(other);
  if (name == "min") return one.minimum(other);
  if (name == "band") return one.bitwise_and(other);
  if (name == "bor") return one.bitwise_or(other);
  TORCH_CHECK_NOT_IMPLEMENTED(name == "bxor", "the reduction ", name, " is not supported");
  return one.bitwise_xor(other);
}

}  // namespace

Collective read_collective(Message& message) {
  return {message.text(), message.integers(), message.text(), message.integer(), message.integer()};
}

at::Tensor reduce(const std::vector<at::Tensor>& terms, const std::string& name) {
  at::Tensor total = terms.front();
  for (std::size_t i = 1; i < terms.size(); ++i) total = combine(total, terms[i], name);
  if (name != "avg") return total;
  return total.div(static_cast<std::int64_t>(terms.size())).to(total.scalar_type());
}

void carry_out(const Collective& collective, const std::vector<Party>& parties) {
  const std::string& kind = collective.kind;
  const at::Tensor total = kind == "all_reduce" || kind == "reduce"
                               ? reduce_piece(parties, 0, collective.reduce)
                               : at::Tensor();
  for (std::size_t to = 0; to < parties.size(); ++to) {
    const std::vector<at::Tensor>& receives = parties[to].receives;
    if (receives.empty()) continue;
    if (total.defined()) {
      deliver(total, receives[0]);
    } else if (kind == "reduce_scatter") {
      deliver(reduce_piece(parties, to, collective.reduce), receives[0]);
    } else if (kind == "send" || kind == "recv") {
      deliver(parties.front().sends.at(0), receives[0]);
    } else if (kind == "broadcast" || kind == "scatter") {
      deliver(parties.at(collective.root).sends.at(kind == "scatter" ? to : 0), receives[0]);
    } else {
      for (std::size_t from = 0; from < parties.size(); ++from) {
        deliver(parties[from].sends.at(kind == "all_to_all" ? to : 0), receives.at(from));
      }
    }
  }
}

}  // namespace shardlens::backend
