# Third-party libraries: the system's copy, else a pinned and checksummed one fetched at build time.

find_package(Threads REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(CLI11 2.1 REQUIRED)
find_package(fmt 8 REQUIRED)

add_library(fmt_library INTERFACE)
target_link_libraries(fmt_library
                      INTERFACE $<IF:$<BOOL:${SHARDLENS_PORTABLE}>,fmt::fmt-header-only,fmt::fmt>)

find_path(ASIO_INCLUDE_DIR asio.hpp REQUIRED)
add_library(asio INTERFACE)
target_include_directories(asio SYSTEM INTERFACE ${ASIO_INCLUDE_DIR})
target_link_libraries(asio INTERFACE Threads::Threads)

find_path(TOMLPLUSPLUS_INCLUDE_DIR toml++/toml.h REQUIRED)
add_library(tomlplusplus INTERFACE)
target_include_directories(tomlplusplus SYSTEM INTERFACE ${TOMLPLUSPLUS_INCLUDE_DIR})

set(SHARDLENS_DOWNLOADS ${PROJECT_BINARY_DIR}/downloads CACHE PATH "Where fetched sources are kept")

# Unpacks the npm package NAME into SHARDLENS_DOWNLOADS/NAME/package.
function(fetch_npm_package name version sha256)
  set(folder ${SHARDLENS_DOWNLOADS}/${name})
  if(EXISTS ${folder}/${sha256})
    return()
  endif()
  find_program(NPM npm REQUIRED)
  file(MAKE_DIRECTORY ${folder})
  execute_process(COMMAND ${NPM} pack --silent ${name}@${version} WORKING_DIRECTORY ${folder}
                  OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
  file(SHA256 ${folder}/${name}-${version}.tgz found)
  if(NOT found STREQUAL sha256)
    message(FATAL_ERROR "${name} ${version} has the checksum ${found}, not ${sha256}")
  endif()
  file(ARCHIVE_EXTRACT INPUT ${folder}/${name}-${version}.tgz DESTINATION ${folder})
  file(TOUCH ${folder}/${sha256})
endfunction()

# Distributions ship a tree-sitter too old for this grammar; its makers publish the C sources on npm.
fetch_npm_package(tree-sitter 0.25.1
                  07aeba8dd71630e7e72b2d4ca3bd2680c3471824100cc5ebff44e78a6ed0b6d3)
fetch_npm_package(tree-sitter-python 0.25.0
                  63b76b3fa8181fd79eaad4abcdb21e2babcb504dbfc7710a89934fa456d26096)
set(runtime ${SHARDLENS_DOWNLOADS}/tree-sitter/package/vendor/tree-sitter/lib)
set(grammar ${SHARDLENS_DOWNLOADS}/tree-sitter-python/package/src)
add_library(tree_sitter STATIC ${runtime}/src/lib.c ${grammar}/parser.c ${grammar}/scanner.c)
set_target_properties(tree_sitter PROPERTIES C_STANDARD 11 C_EXTENSIONS ON)
target_include_directories(tree_sitter SYSTEM PUBLIC ${runtime}/include PRIVATE ${runtime}/src)
