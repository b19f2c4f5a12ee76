# Script: writes OUTPUT, a C++ file whose FUNCTION returns FILES with paths relative to ROOT.
set(entries "")
foreach(file IN LISTS FILES)
  file(RELATIVE_PATH path ${ROOT} ${file})
  file(READ ${file} text)
  string(APPEND entries "    {\"${path}\", R\"embedded(${text})embedded\"sv},\n")
endforeach()
file(WRITE ${OUTPUT} "#include <span>
#include <vector>

#include \"protocol/embedded_file.h\"

namespace shardlens {
std::span<const EmbeddedFile> ${FUNCTION}() {
  using namespace std::string_view_literals;
  static const std::vector<EmbeddedFile> files = {
${entries}  };
  return files;
}
}  // namespace shardlens
")
