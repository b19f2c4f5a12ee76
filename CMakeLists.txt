cmake_minimum_required(VERSION 3.22)
project(shardlens VERSION 0.1.0 LANGUAGES C CXX)

option(SHARDLENS_TESTS "Build the C++ tests" OFF)
option(SHARDLENS_PORTABLE "Make a program that needs no shared library but libc" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(.cmake/dependencies.cmake)
include(.cmake/layers.cmake)

# A layer may include only the layers that it names; docs/architecture.md gives the reasons.
shardlens_layer(protocol protocol USES nlohmann_json::nlohmann_json)
shardlens_layer(trace server/trace USES protocol)
shardlens_layer(syntax server/syntax USES protocol tree_sitter)
shardlens_layer(analysis server/analysis USES trace syntax)
shardlens_layer(features server/features USES analysis)
shardlens_layer(workspace server/workspace USES analysis asio tomlplusplus)
shardlens_layer(lsp server/lsp USES features workspace)
shardlens_layer(cli server/cli USES features workspace CLI11::CLI11)

shardlens_embed(workspace worker_files capture "*.py" "*.cpp" "*.h")
shardlens_embed(cli report_files server/cli/report "*.html" "*.css" "*.js")

add_executable(shardlens server/main.cpp)
target_link_libraries(shardlens PRIVATE cli lsp)
if(SHARDLENS_PORTABLE AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_link_options(shardlens PRIVATE -static-libstdc++ -static-libgcc)
endif()
if(SKBUILD)
  install(TARGETS shardlens RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  install(TARGETS shardlens RUNTIME DESTINATION bin)
endif()
