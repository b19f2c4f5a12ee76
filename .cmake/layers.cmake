# How a folder becomes a library and a test program, and how files are compiled into the program.

add_library(common INTERFACE)
target_include_directories(common INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_definitions(common INTERFACE SHARDLENS_VERSION="${PROJECT_VERSION}")
target_compile_options(common INTERFACE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(common INTERFACE fmt_library)

if(SHARDLENS_TESTS)
  enable_testing()
  find_package(Catch2 REQUIRED)
  add_library(test_main STATIC tests/support/main.cpp)
  target_link_libraries(test_main PUBLIC Catch2::Catch2)
endif()

# Builds FOLDER as the library NAME, and tests/FOLDER as the program NAME_tests.
function(shardlens_layer name folder)
  cmake_parse_arguments(PARSE_ARGV 2 layer "" "" USES)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  file(CONFIGURE OUTPUT empty.cpp CONTENT "")
  add_library(${name} STATIC ${sources} ${PROJECT_BINARY_DIR}/empty.cpp)
  target_link_libraries(${name} PUBLIC common ${layer_USES})

  file(GLOB_RECURSE tests CONFIGURE_DEPENDS tests/${folder}/*.cpp)
  if(SHARDLENS_TESTS AND tests)
    add_executable(${name}_tests ${tests})
    target_link_libraries(${name}_tests PRIVATE ${name} test_main)
    add_test(NAME ${name} COMMAND ${name}_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  endif()
endfunction()

# Adds `std::span<const EmbeddedFile> shardlens::FUNCTION()` to LAYER: the files under FOLDER that
# match the patterns, sorted by path.
function(shardlens_embed layer function folder)
  list(TRANSFORM ARGN PREPEND ${folder}/ OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${patterns})
  set(output ${PROJECT_BINARY_DIR}/embedded/${function}.cpp)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DFUNCTION=${function} -DROOT=${PROJECT_SOURCE_DIR}/${folder}
            "-DFILES=${files}" -DOUTPUT=${output} -P ${PROJECT_SOURCE_DIR}/.cmake/embed.cmake
    DEPENDS ${files} .cmake/embed.cmake
    COMMENT "Embedding ${folder}"
    VERBATIM)
  target_sources(${layer} PRIVATE ${output})
endfunction()
