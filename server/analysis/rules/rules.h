#pragma once

#include "server/analysis/rule.h"

/// Each is defined in the file of its name, and listed in server/analysis/rule.cpp.
namespace shardlens::rules {

extern const Rule kMixedTensor;
extern const Rule kNoShardingRule;
extern const Rule kBadView;
extern const Rule kMeshMismatch;
extern const Rule kRuntimeError;
extern const Rule kCollectiveMismatch;
extern const Rule kWrongGradient;
extern const Rule kWrongResult;
extern const Rule kLostWrite;
extern const Rule kPartialEscape;
extern const Rule kReplicaDivergence;
extern const Rule kMissingWait;
extern const Rule kUninitializedTensor;
extern const Rule kUntrainedParameter;
extern const Rule kBrokenTie;
extern const Rule kRecomputeMismatch;
extern const Rule kLocalClipping;
extern const Rule kUnreducedGradient;
extern const Rule kRescaledGradient;
extern const Rule kShardAsWhole;
extern const Rule kSameSamples;
extern const Rule kUnsharedSkip;
extern const Rule kCheckpointCollision;
extern const Rule kIncompleteCheckpoint;
extern const Rule kDroppedGradient;
extern const Rule kUnequalTokenCounts;
extern const Rule kUnusedPlan;
extern const Rule kGraphBreak;
extern const Rule kRecompile;
extern const Rule kImplicitCollective;
extern const Rule kRedundantCollective;
extern const Rule kUnevenShard;
extern const Rule kExportFailure;
extern const Rule kGlobalStateLeak;
extern const Rule kMemoryBudget;
extern const Rule kCommunicationRegression;
extern const Rule kUnusedSuppression;
extern const Rule kSimulationLimit;
extern const Rule kSubstitutedKernel;
extern const Rule kNotReached;

}  // namespace shardlens::rules
