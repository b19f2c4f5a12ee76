# What the C++ tests are built with, and the fuzz targets.

enable_testing()
add_custom_target(tests)
find_package(Catch2 QUIET)
if(NOT Catch2_FOUND)
  message(FATAL_ERROR "The tests need Catch2. On Debian and Ubuntu, `./dev setup` installs it.")
endif()

# Tests run once: optimising them costs more than it saves, and sanitizing their own code would
# double the time to compile them.
add_library(test_flags INTERFACE)
target_compile_options(test_flags INTERFACE -O0 -fno-sanitize=all)
target_link_libraries(test_flags INTERFACE common Catch2::Catch2)

if(Catch2_VERSION VERSION_LESS 3)
  add_library(test_main STATIC tests/support/main.cpp)
  target_link_libraries(test_main PUBLIC test_flags)
else()
  target_include_directories(test_flags INTERFACE tests/support/catch3)
  add_library(test_main INTERFACE)
  target_link_libraries(test_main INTERFACE test_flags Catch2::Catch2WithMain)
endif()

# Tests stay separate files, so that their helpers' names are free.
if(SHARDLENS_UNITY)
  file(CONFIGURE OUTPUT empty.cpp CONTENT "")
  add_library(test_headers OBJECT ${PROJECT_BINARY_DIR}/empty.cpp)
  target_link_libraries(test_headers PRIVATE test_flags)
  target_precompile_headers(test_headers PRIVATE <tests/support/precompiled.h>)
endif()

# tests/fuzz/NAME.cpp becomes fuzz_NAME. Without libFuzzer, it replays the seeds in tests/fuzz/NAME/.
file(GLOB fuzz_targets CONFIGURE_DEPENDS tests/fuzz/*.cpp)
add_library(fuzz_replay STATIC tests/support/fuzz_replay.cpp)
foreach(source IN LISTS fuzz_targets)
  cmake_path(GET source STEM name)
  add_executable(fuzz_${name} ${source})
  target_link_libraries(fuzz_${name} PRIVATE analysis)
  if(SHARDLENS_LIBFUZZER)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    target_link_libraries(fuzz_${name} PRIVATE fuzz_replay)
    target_compile_options(fuzz_${name} PRIVATE -O0)
    add_dependencies(tests fuzz_${name})
    add_test(NAME fuzz_${name} COMMAND fuzz_${name} ${PROJECT_SOURCE_DIR}/tests/fuzz/${name})
  endif()
endforeach()
# Its two files alone: the layers above `analysis` take minutes to compile with sanitizers.
target_sources(fuzz_baseline PRIVATE server/cli/baseline/baseline.cpp
                                     server/features/difference.cpp)
