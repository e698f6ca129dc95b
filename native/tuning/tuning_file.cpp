#include "tuning/tuning_file.h"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>

#include "fatkernels/runtime/error.h"

namespace fatattn {
namespace {

using Json = nlohmann::json;

constexpr int kNewestVersion = 1;
constexpr size_t kMostBytes = 1 << 20;
constexpr size_t kDeepestNesting = 16;
constexpr size_t kLongestText = 256;  // as long as the driver lets a card's name be
constexpr int kLargestOverride = 1 << 16;

constexpr std::pair<const char*, int Overrides::*> kOverrides[] = {
    {"crossover_rows", &Overrides::crossover_rows},
    {"tile_rows", &Overrides::tile_rows},
    {"blocks", &Overrides::blocks},
    {"warps", &Overrides::warps},
    {"stages", &Overrides::stages},
    {"splits", &Overrides::splits}};

template <class... Parts>
[[noreturn]] void refuse(const std::string& path, const Parts&... cause) {
  bad_value("the tuning file ", path, " (FATATTN_TUNING) ", cause...);
}

// Enough of a value for an error to name it by.
std::string excerpt(const Json& value) { return value.dump(-1, ' ', true).substr(0, 60); }

// A value, and the way to it from the top of its file.
class Field {
 public:
  Field(const std::string& path, const Json& value, std::string name = "")
      : path_(path), value_(value), name_(std::move(name)) {}

  const Json& object() const {
    if (!value_.is_object()) expect("an object");
    return value_;
  }

  Field operator[](const std::string& key) const {
    const std::string name = concat(name_, name_.empty() ? "" : ".", key.substr(0, 60));
    if (!object().contains(key)) refuse(path_, "is damaged: ", name, " is missing");
    return {path_, value_[key], name};
  }

  std::vector<Field> items() const {
    if (!value_.is_array()) expect("a list");
    std::vector<Field> items;
    for (const Json& item : value_)
      items.emplace_back(path_, item, concat(name_, "[", items.size(), "]"));
    return items;
  }

  // Tools that rewrite JSON may turn 4 into 4.0.
  int64_t count(int64_t least, int64_t most = int64_t{1} << 48) const {
    const double number = value_.is_number() ? value_.get<double>() : -1;
    if (number < double(least) || number > double(most) || number != std::floor(number)) {
      expect(concat("a whole number from ", least, " to ", most));
    }
    return int64_t(number);
  }

  std::string text() const {
    if (!value_.is_string() || value_.get_ref<const std::string&>().size() > kLongestText)
      expect(concat("text of up to ", kLongestText, " bytes"));
    return value_.get<std::string>();
  }

  template <class Enum>
  Enum one_of(Enum first, Enum last) const {
    std::string names;
    for (int code = int(first); code <= int(last); ++code) {
      if (text() == name_of(Enum(code))) return Enum(code);
      names += concat(names.empty() ? "" : ", ", name_of(Enum(code)));
    }
    expect("one of " + names);
  }

  [[noreturn]] void expect(const std::string& wanted) const {
    damaged(concat("is ", excerpt(value_), "; it must be ", wanted));
  }

  [[noreturn]] void damaged(const std::string& how) const {
    refuse(path_, "is damaged: ", name_, " ", how);
  }

 private:
  const std::string& path_;
  const Json& value_;
  std::string name_;
};

CallShape read_shape(const Field& shape) {
  return {shape["operation"].one_of(Operation::kAttention, Operation::kKda),
          shape["dtype"].one_of(Type::kF32, Type::kBf16),
          shape["k_format"].one_of(Type::kF32, Type::kQ4_0),
          shape["v_format"].one_of(Type::kF32, Type::kQ4_0),
          shape["heads"].count(1),
          shape["kv_heads"].count(1),
          shape["dim"].count(1),
          shape["value_dim"].count(1),
          shape["batch"].count(1),
          shape["queries"].count(1),
          shape["capacity"].count(0)};
}

// `origin` gains the settings, in words.
TunedRow read_overrides(const Field& wishes, const std::string& origin) {
  TunedRow row;
  for (const auto& item : wishes.object().items()) {
    const Field field = wishes[item.key()];
    const auto* wanted = std::find_if(std::begin(kOverrides), std::end(kOverrides),
                                      [&](const auto& known) { return item.key() == known.first; });
    row.origin += concat(row.origin.empty() ? ": " : ", ", item.key(), " ");
    if (item.key() == "tier") {
      row.origin += name_of(row.overrides.tier = field.one_of(Tier::kMma, Tier::kWgmma));
    } else if (wanted != std::end(kOverrides)) {
      append(row.origin, row.overrides.*wanted->second = int(field.count(1, kLargestOverride)));
    } else {
      field.damaged("is not a known setting");
    }
  }
  row.origin = origin + row.origin;
  return row;
}

TunedGpu read_gpu(const std::string& path, const Field& field) {
  TunedGpu gpu{path,
               field["name"].text(),
               int(field["sm"].count(1, kLargestOverride)),
               int(field["multiprocessors"].count(1, kLargestOverride)),
               {}};
  for (const Field& row : field["rows"].items()) {
    const std::string origin =
        concat("row ", gpu.rows.size() + 1, " of ", path, ", measured on ", gpu.name);
    if (!gpu.rows
             .emplace(read_shape(row["shape"]).shape_class(), read_overrides(row["choice"], origin))
             .second) {
      row.damaged("is for the same shapes as an earlier row");
    }
  }
  return gpu;
}

// Looks for what the parser lets pass: deep nesting, and two equal keys, of which the last would
// win. The parser's own callback takes quadratic time over a long list.
class Inspector : public Json::json_sax_t {
 public:
  explicit Inspector(const std::string& path) : path_(path) {}

  bool start_object(size_t) override { return enter(); }
  bool start_array(size_t) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }
  bool key(std::string& name) override {
    if (keys_.back().insert(name).second) return true;
    refuse(path_, "is damaged: an object has the key ", excerpt(name), " twice");
  }
  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    const char* message = std::strchr(error.what(), ']');  // after the library's own code
    refuse(path_, "is damaged:", std::string(message ? message + 1 : error.what()).substr(0, 300));
  }

  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(int64_t) override { return true; }
  bool number_unsigned(uint64_t) override { return true; }
  bool number_float(double, const std::string&) override { return true; }
  bool string(std::string&) override { return true; }
  bool binary(Json::binary_t&) override { return true; }

 private:
  bool enter() {
    if (keys_.size() > kDeepestNesting) refuse(path_, "is damaged: it is nested too deeply");
    keys_.emplace_back();
    return true;
  }
  bool leave() {
    keys_.pop_back();
    return true;
  }

  const std::string& path_;
  std::vector<std::set<std::string>> keys_;
};

Json parse_json(const std::string& path, std::string_view text) {
  if (text.find('\0') != text.npos) refuse(path, "is not UTF-8 text; save it as that");
  Inspector inspector(path);
  Json::sax_parse(text, &inspector);
  return Json::parse(text);
}

std::string read_text(const std::string& path) {
  struct stat status;
  if (stat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) refuse(path, "is not a file");
  const auto close = [](FILE* opened) { std::fclose(opened); };
  const std::unique_ptr<FILE, decltype(close)> file(std::fopen(path.c_str(), "rbe"), close);
  std::string text(kMostBytes + 1, '\0');
  if (file) text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  if (!file || std::ferror(file.get())) refuse(path, "cannot be read: ", std::strerror(errno));
  return text;
}

std::string card_text(const std::string& name, int sm, int multiprocessors) {
  return concat(name, " (sm_", sm, ", ", multiprocessors, " multiprocessors)");
}

}  // namespace

const TunedGpu* TuningFile::for_card(const Device& card) const {
  for (const TunedGpu& gpu : gpus) {
    const bool is_same = gpu.name == card.name && gpu.multiprocessors == card.multiprocessors;
    if (gpu.sm == card.sm && (is_same || card.is_typical)) return &gpu;
  }
  if (card.is_typical) return nullptr;
  std::string others;
  for (const TunedGpu& gpu : gpus) {
    if (others.size() > 2 * kLongestText) {
      others += " and more";
      break;
    }
    others += (others.empty() ? "" : " and ") + card_text(gpu.name, gpu.sm, gpu.multiprocessors);
  }
  refuse(path, "was made for another card: for ", others, ", not for ",
         card_text(card.name, card.sm, card.multiprocessors),
         ". `fatattn tune` on this card adds it to the file.");
}

TuningFile parse_tuning(const std::string& path, std::string_view text) {
  if (text.size() > kMostBytes) refuse(path, "is too large: the limit is ", kMostBytes, " bytes");
  const Json json = parse_json(path, text);
  if (!json.is_object() || json.value("format", Json()) != "fatattn tuning") {
    refuse(path, "is not one: it lacks \"format\": \"fatattn tuning\"");
  }
  const Field top(path, json);
  if (const int64_t version = top["version"].count(1); version > kNewestVersion) {
    refuse(path, "is from a newer fatattn: it has version ", version,
           ", and fatattn " FATATTN_VERSION " reads up to ", kNewestVersion,
           ". Upgrade, or tune again into another file.");
  }
  TuningFile file{path, {}};
  std::set<std::tuple<std::string, int, int>> cards;
  for (const Field& field : top["gpus"].items()) {
    TunedGpu gpu = read_gpu(path, field);
    if (!cards.emplace(gpu.name, gpu.sm, gpu.multiprocessors).second)
      field.damaged("is the same card as an earlier one");
    file.gpus.push_back(std::move(gpu));
  }
  if (file.gpus.empty()) top["gpus"].damaged("is empty");
  return file;
}

TuningFile read_tuning(const std::string& path) { return parse_tuning(path, read_text(path)); }

const TuningFile& load_tuning(const std::string& path) {
  thread_local const TuningFile* latest = nullptr;
  if (latest && latest->path == path) return *latest;

  // Never destroyed: another thread may still be in a call while the process exits.
  static auto& files = *new std::map<std::string, TuningFile>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  auto found = files.find(path);
  if (found == files.end()) found = files.emplace(path, read_tuning(path)).first;
  return *(latest = &found->second);
}

}  // namespace fatattn
