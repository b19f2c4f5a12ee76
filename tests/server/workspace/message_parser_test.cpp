#include "server/workspace/message_parser.h"

#include <string>

#include <catch2/catch.hpp>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace shardlens {
namespace {

std::string repeated(int id, int size) {
  return fmt::format(
      R"({{"type":"records","id":{},"rank":0,"repeated":true,"records":[["resize",0,{}]]}})", id,
      size);
}

TEST_CASE("repeated records are parsed once") {
  MessageParser parser;
  const MessageParser::Message first = parser.parse(repeated(1, 8));
  CHECK(parser.parse(repeated(2, 9)).records->dump() == R"([["resize",0,9]])");
  const MessageParser::Message again = parser.parse(repeated(3, 8));
  CHECK(again.fields->at("id") == 3);
  CHECK(again.records == first.records);
  CHECK(again.records->dump() == R"([["resize",0,8]])");
}

TEST_CASE("only a few repeated records are kept") {
  MessageParser parser;
  const MessageParser::Message first = parser.parse(repeated(0, 0));
  for (int size = 1; size < 10; ++size) CHECK(parser.parse(repeated(size, size)).records);
  CHECK(first.records.use_count() == 1);
}

TEST_CASE("printed text that looks like repeated records stays text") {
  const nlohmann::json message = {{"text", R"(,"repeated":true,"records":[])"}};
  const MessageParser::Message parsed = MessageParser().parse(message.dump());
  CHECK(*parsed.fields == message);
  CHECK_FALSE(parsed.records);
}

}  // namespace
}  // namespace shardlens
