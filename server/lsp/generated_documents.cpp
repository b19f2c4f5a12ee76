#include "server/lsp/generated_documents.h"

#include <cctype>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <system_error>
#include <utility>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "protocol/uri.h"
#include "server/workspace/files.h"
#include "server/workspace/folders.h"

namespace shardlens::lsp {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kScheme = "shardlens";
constexpr std::size_t kMaxTitleBytes = 160;

/// Also removes those that servers which were killed have left behind.
fs::path make_private_folder() {
  const fs::path parent = cache_folder() / "documents";
  fs::create_directories(parent);
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::days(7);
  for (const fs::directory_entry& entry : fs::directory_iterator(parent)) {
    std::error_code gone;
    if (entry.last_write_time(gone) < long_ago) fs::remove_all(entry.path(), gone);
  }
  std::string folder = parent / "XXXXXX";
  if (mkdtemp(folder.data()) == nullptr)
    throw std::system_error(errno, std::generic_category(), folder);
  return resolved(folder);
}

}  // namespace

GeneratedDocuments::~GeneratedDocuments() {
  std::error_code ignored;
  if (!folder_.empty()) fs::remove_all(folder_, ignored);
}

std::string GeneratedDocuments::name_for(const std::string& kind, const std::string& title) {
  std::string safe = title.substr(title.size() - std::min(title.size(), kMaxTitleBytes));
  for (char& byte : safe) {
    if (std::isalnum(static_cast<unsigned char>(byte)) == 0 && byte != '.' && byte != '-')
      byte = '_';
  }
  return fmt::format("{}/{}", kind, safe);
}

void GeneratedDocuments::set(const std::string& name, std::string text) {
  const std::string* old = this->text(name);
  if (old != nullptr && *old == text) return;
  if (!client_.virtual_documents) write_file(name, text);
  texts_[name] = std::move(text);
  if (client_.virtual_documents && old != nullptr) {
    connection_.request("workspace/textDocumentContent/refresh", {{"uri", uri_of(name)}});
  }
}

const std::string* GeneratedDocuments::text(const std::string& name) const {
  const auto found = texts_.find(name);
  return found == texts_.end() ? nullptr : &found->second;
}

std::string GeneratedDocuments::uri_of(const std::string& name) const {
  return client_.virtual_documents ? uri_of_path("/" + name, kScheme)
                                   : uri_of_path((folder_ / name).string());
}

std::string GeneratedDocuments::name_of(const std::string& uri) const {
  if (const auto path = path_of_uri(uri, kScheme)) return path->substr(1);
  const auto path = path_of_uri(uri);
  if (!path || folder_.empty() || !is_within(*path, folder_)) return {};
  return fs::path(*path).lexically_relative(folder_);
}

void GeneratedDocuments::show(const std::string& name, const Json& selection) {
  if (!client_.show_document) {
    const std::string where = client_.virtual_documents ? uri_of(name) : (folder_ / name).string();
    connection_.show(MessageType::kInfo, fmt::format("shardlens: open {}", where));
    return;
  }
  Json params = {{"uri", uri_of(name)}, {"takeFocus", true}};
  if (!selection.is_null()) params["selection"] = selection;
  connection_.request("window/showDocument", std::move(params));
}

void GeneratedDocuments::write_file(const std::string& name, const std::string& text) {
  try {
    if (folder_.empty()) folder_ = make_private_folder();
    const fs::path path = folder_ / name;
    const fs::path draft = folder_ / "draft";
    fs::create_directories(path.parent_path());
    std::ofstream file(draft, std::ios::binary);
    file << text;
    file.close();
    if (!file) throw std::system_error(errno, std::generic_category(), draft.string());
    fs::permissions(draft, fs::perms::owner_read);
    fs::rename(draft, path);
  } catch (const std::runtime_error& error) {
    throw RpcError(RpcCode::kRequestFailed,
                   fmt::format("cannot write to the cache folder: {}", error.what()));
  }
}

}  // namespace shardlens::lsp
