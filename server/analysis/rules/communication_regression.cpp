#include "server/analysis/rules/rules.h"

namespace shardlens::rules {

const Rule kCommunicationRegression{
    .name = "communication-regression",
    .severity = Severity::kError,
    .summary = "more traffic than in the baseline",
    .explanation = R"(`shardlens check --baseline FILE` compares a target's collectives with those
stored in the file. A change that adds a gather costs time in every step and fails no test. If
the increase is meant, store it with `--update-baseline`.)",
};

}  // namespace shardlens::rules
