# Keeps compiling short. With ccache, a checkout, its wheel and its clones share their objects.

string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER
      env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_DEPEND=1
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE})
  set(CMAKE_C_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

# Replaces the sources in VARIABLE by a file for each of their folders, which includes them: most of a
# file's time goes to templates that its neighbours need too. Unlike CMake's own unity files, these
# hold no absolute path, so ccache knows them in any checkout.
function(join_by_folder variable)
  set(names "")
  foreach(source IN LISTS ${variable})
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
    cmake_path(GET path PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER ${folder} name)
    string(APPEND text_${name} "#include \"${path}\"\n")
    list(APPEND names ${name})
  endforeach()
  list(REMOVE_DUPLICATES names)
  set(joined "")
  foreach(name IN LISTS names)
    file(CONFIGURE OUTPUT unity/${name}.cpp CONTENT "${text_${name}}")
    list(APPEND joined ${PROJECT_BINARY_DIR}/unity/${name}.cpp)
  endforeach()
  set(${variable} ${joined} PARENT_SCOPE)
endfunction()
