#include "protocol/framing.h"

#include <random>
#include <string>
#include <vector>

#include <catch2/catch.hpp>
#include <nlohmann/json.hpp>

#include "protocol/json_rpc.h"

namespace shardlens {
namespace {

using Catch::Contains;

std::vector<WireFrame> decode(std::string_view stream, std::size_t piece, std::size_t limit = 100) {
  FrameDecoder decoder(limit);
  std::vector<WireFrame> frames;
  for (std::size_t i = 0; i < stream.size(); i += piece) {
    decoder.feed(stream.substr(i, piece));
    while (auto frame = decoder.next()) frames.push_back(*frame);
  }
  return frames;
}

TEST_CASE("frames are read however the stream is cut") {
  const std::string stream =
      encode_frame("{\"é\":1}") + encode_frame("") +
      "Content-Type: application/vscode-jsonrpc\r\ncontent-length:2 \r\n\r\n[]";
  for (std::size_t piece = 1; piece <= stream.size(); ++piece) {
    CHECK(decode(stream, piece) == std::vector<WireFrame>{{"{\"é\":1}"}, {""}, {"[]"}});
  }
}

TEST_CASE("a message over the limit is refused at once and skipped") {
  CHECK_THAT(decode("Content-Length: 101\r\n\r\n", 64).at(0).error,
             Contains("over the limit of 100"));

  const std::string body = encode_frame("1") + std::string(200, ' ');
  const auto frames = decode(encode_frame(body) + encode_frame("2"), 7);
  REQUIRE(frames.size() == 2);
  CHECK(frames[1].body == "2");
}

TEST_CASE("reading goes on after a broken header") {
  const std::string broken =
      GENERATE(as<std::string>(), "Content-Length: -1\r\n\r\n{}",
               "Content-Length: 99999999999999999999999\r\n\r\n{}", "Content-Length: 2x\r\n\r\n{}",
               "Other: 2\r\n\r\n{}", std::string(3 * kMaxHeaderBytes, 'x'));
  const auto frames = decode(broken + encode_frame("ok"), GENERATE(5U, 100000U));
  REQUIRE(frames.size() == 2);
  CHECK_THAT(frames[0].error, Contains("header"));
  CHECK(frames[1].body == "ok");
}

TEST_CASE("random streams give the same frames in pieces as in one") {
  const std::vector<std::string> parts = {
      "Content-Length:",     "\r\n", "\r\n\r\n", "3", " ", "120", "{}x", encode_frame("[1]"),
      std::string(3000, '-')};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 200; ++round) {
    std::string stream;
    for (int i = 0; i < 24; ++i) stream += parts[random() % parts.size()];
    REQUIRE(decode(stream, 1 + (random() % 900)) == decode(stream, stream.size()));
  }
}

TEST_CASE("nesting is limited, but not inside strings") {
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  CHECK(parse_message(nested(kMaxJsonDepth)).is_array());
  CHECK_THROWS_WITH(parse_message(nested(1'000'000)), Contains("nested deeper than 128"));
  CHECK(parse_message("\"\\\"" + nested(1000) + "\"").is_string());
}

TEST_CASE("bytes that are not UTF-8 are replaced when written") {
  CHECK(parse_message(result_body(1, "a\xFF"))["result"] == "a\xEF\xBF\xBD");
}

}  // namespace
}  // namespace shardlens
