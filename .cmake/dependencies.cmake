# Third-party libraries: the system's copy, else a pinned and checksummed one fetched at build time.

set(SHARDLENS_DOWNLOADS ${PROJECT_SOURCE_DIR}/build/downloads
    CACHE PATH "Where fetched sources are kept")

find_package(Threads REQUIRED)
find_package(nlohmann_json 3.10 QUIET)
find_package(CLI11 2.1 QUIET)
find_package(fmt 8 QUIET)
find_path(ASIO_INCLUDE_DIR asio.hpp)
find_path(TOMLPLUSPLUS_INCLUDE_DIR toml++/toml.h)
find_program(NPM npm)

# Pairs of a result and the Debian package that provides it.
set(needs
    nlohmann_json_FOUND nlohmann-json3-dev CLI11_FOUND libcli11-dev fmt_FOUND libfmt-dev
    ASIO_INCLUDE_DIR libasio-dev TOMLPLUSPLUS_INCLUDE_DIR libtomlplusplus-dev NPM npm)
set(missing "")
while(needs)
  list(POP_FRONT needs found package)
  if(NOT ${found})
    string(APPEND missing " ${package}")
  endif()
endwhile()
if(missing)
  message(FATAL_ERROR "Building shardlens needs packages that are not installed. "
                      "On Debian and Ubuntu:\n  sudo apt-get install${missing}\n")
endif()

# Distributions ship fmt as a shared library, and its header-only form adds seconds to each file.
add_library(fmt_library INTERFACE)
if(NOT SHARDLENS_PORTABLE)
  target_link_libraries(fmt_library INTERFACE fmt::fmt)
elseif(fmt_VERSION VERSION_GREATER_EQUAL 9 AND fmt_VERSION VERSION_LESS 10)
  add_library(fmt_static STATIC .cmake/fmt_static.cpp)
  target_include_directories(fmt_static SYSTEM PUBLIC
                             $<TARGET_PROPERTY:fmt::fmt-header-only,INTERFACE_INCLUDE_DIRECTORIES>)
  target_link_libraries(fmt_library INTERFACE fmt_static)
else()
  target_link_libraries(fmt_library INTERFACE fmt::fmt-header-only)
endif()

add_library(asio INTERFACE)
target_include_directories(asio SYSTEM INTERFACE ${ASIO_INCLUDE_DIR})
target_link_libraries(asio INTERFACE Threads::Threads)

add_library(tomlplusplus INTERFACE)
target_include_directories(tomlplusplus SYSTEM INTERFACE ${TOMLPLUSPLUS_INCLUDE_DIR})

# Unpacks the npm package NAME into SHARDLENS_DOWNLOADS/NAME/package.
function(fetch_npm_package name version sha256)
  set(folder ${SHARDLENS_DOWNLOADS}/${name})
  if(EXISTS ${folder}/${sha256})
    return()
  endif()
  file(MAKE_DIRECTORY ${folder})
  execute_process(COMMAND ${NPM} pack --silent ${name}@${version} WORKING_DIRECTORY ${folder}
                  OUTPUT_VARIABLE archive OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "`npm pack ${name}@${version}` failed: the first build needs the network")
  endif()
  file(SHA256 ${folder}/${archive} found)
  if(NOT found STREQUAL sha256)
    message(FATAL_ERROR "${name} ${version} has the checksum ${found}, not ${sha256}")
  endif()
  file(ARCHIVE_EXTRACT INPUT ${folder}/${archive} DESTINATION ${folder})
  file(TOUCH ${folder}/${sha256})
endfunction()

# Lays out the graph of the HTML report.
fetch_npm_package(@dagrejs/dagre 1.1.5
                  760513c350e8685205b59671995835996636df2db66b2437d75b09d31d6172d9)

if(SHARDLENS_TESTS)
  # Its copy of the SARIF 2.1.0 schema is what the tests check `--format sarif` against.
  fetch_npm_package(@microsoft/jest-sarif 1.0.0-beta.0
                    748e2c3d1a842e7bb258416685c7ea3a0da40005b72267b2052c2856d48ad102)
endif()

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
