# How a folder becomes a library and a test program, and how files are compiled into the program.

add_library(common INTERFACE)
target_include_directories(common INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_definitions(common INTERFACE SHARDLENS_VERSION="${PROJECT_VERSION}")
target_compile_options(common INTERFACE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(common INTERFACE fmt_library nlohmann_json::nlohmann_json)

# Builds FOLDER as the library NAME, and tests/FOLDER as the program NAME_tests. COLD marks a layer
# whose speed hardly matters, and which is optimised less so that it compiles sooner.
function(shardlens_layer name folder)
  cmake_parse_arguments(PARSE_ARGV 2 layer COLD "" USES)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(SHARDLENS_UNITY)
    join_by_folder(sources)
  endif()
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC common ${layer_USES})
  if(layer_COLD)
    target_compile_options(${name} PRIVATE $<$<CONFIG:Release>:-O1>)
  endif()

  file(GLOB_RECURSE tests CONFIGURE_DEPENDS tests/${folder}/*.cpp)
  if(SHARDLENS_TESTS AND tests)
    add_executable(${name}_tests ${tests})
    target_link_libraries(${name}_tests PRIVATE ${name} test_main)
    if(TARGET test_headers)
      target_precompile_headers(${name}_tests REUSE_FROM test_headers)
    endif()
    add_dependencies(tests ${name}_tests)
    add_test(NAME ${name} COMMAND ${name}_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  endif()
endfunction()

# Adds `std::span<const EmbeddedFile> shardlens::FUNCTION()` to LAYER: the files under FOLDER that
# match the patterns, sorted by path.
function(shardlens_embed layer function folder)
  cmake_path(ABSOLUTE_PATH folder)
  list(TRANSFORM ARGN PREPEND ${folder}/ OUTPUT_VARIABLE patterns)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${patterns})
  set(output ${PROJECT_BINARY_DIR}/embedded/${function}.cpp)
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${CMAKE_COMMAND} -DFUNCTION=${function} -DROOT=${folder}
            "-DFILES=${files}" -DOUTPUT=${output} -P ${PROJECT_SOURCE_DIR}/.cmake/embed.cmake
    DEPENDS ${files} .cmake/embed.cmake
    COMMENT "Embedding ${folder}"
    VERBATIM)
  target_sources(${layer} PRIVATE ${output})
endfunction()
