#include "api/options.h"

#include <unistd.h>

#include <cctype>
#include <charconv>
#include <initializer_list>
#include <string_view>

#include "api/entry.h"
#include "fatkernels/runtime/device.h"

namespace fatattn {
namespace {

static_assert(int(Tier::kCpu) == FATATTN_TIER_CPU && int(Tier::kSimt) == FATATTN_TIER_SIMT &&
              int(Tier::kMma) == FATATTN_TIER_MMA && int(Tier::kWgmma) == FATATTN_TIER_WGMMA &&
              int(Tier::kTcgen05) == FATATTN_TIER_TCGEN05);

constexpr char kStrays[] = " \t\r\n\"'";

// A shell leaves ~ alone inside quotes.
std::string path_of(std::string_view typed) {
  typed.remove_prefix(std::min(typed.find_first_not_of(kStrays), typed.size()));
  typed = typed.substr(0, typed.find_last_not_of(kStrays) + 1);
  const char* home = typed.substr(0, 2) == "~/" ? std::getenv("HOME") : nullptr;
  return home ? concat(home, typed.substr(1)) : std::string(typed);
}

// One FATATTN_* variable, as people type it: in any case, with stray spaces or quotes.
class Setting {
 public:
  Setting(std::string_view name, const char* value) : name_(name), typed_(value) {
    for (const char* c = value; *c; ++c) {
      if (!std::strchr(kStrays, *c)) text_ += char(std::tolower(static_cast<unsigned char>(*c)));
    }
  }

  bool is_blank() const { return text_.empty(); }

  bool ends_with(std::string_view end) const {
    return text_.size() >= end.size() &&
           text_.compare(text_.size() - end.size(), end.size(), end) == 0;
  }

  int32_t as_switch() const { return as_switch_or("1 or 0"); }

  int32_t as_switch_or(const char* expected) const {
    if (is_one_of({"1", "true", "on", "yes"})) return FATATTN_ON;
    if (is_one_of({"0", "false", "off", "no"})) return FATATTN_OFF;
    refuse(expected);
  }

  int32_t as_tier() const {
    for (int tier = 0; tier < int(std::size(kTierNames)); ++tier) {
      if (text_ == kTierNames[tier]) return tier;
    }
    refuse("auto, cpu, simt, mma, wgmma or tcgen05");
  }

  int32_t as_splits() const {
    const int splits = is_one_of({"auto"}) ? 0 : number(text_);
    if (splits < 0 || splits > kMaxSplits) refuse("auto, or a count from 1 to 1024");
    return splits;
  }

  int32_t as_arch() const {
    if (is_one_of({"auto"})) return 0;
    std::string digits = text_;
    if (digits.rfind("sm", 0) == 0) digits.erase(0, digits.rfind("sm_", 0) == 0 ? 3 : 2);
    if (!digits.empty() && (digits.back() == 'a' || digits.back() == 'f')) digits.pop_back();
    if (digits.size() > 2 && digits[digits.size() - 2] == '.') digits.erase(digits.size() - 2, 1);
    if (!is_plausible_sm(number(digits))) refuse("an architecture such as sm_86, 86 or 8.6");
    return number(digits);
  }

 private:
  bool is_one_of(std::initializer_list<std::string_view> words) const {
    return std::find(words.begin(), words.end(), text_) != words.end();
  }

  static int number(const std::string& digits) {
    int value = -1;
    const char* end = digits.data() + digits.size();
    return std::from_chars(digits.data(), end, value).ptr == end ? value : -1;
  }

  [[noreturn]] void refuse(const char* expected) const {
    bad_value("the environment variable FATATTN_", name_, " is '", typed_, "'; it must be ",
              expected);
  }

  std::string_view name_;
  const char* typed_;
  std::string text_;
};

struct Variable {
  std::string_view name;
  int32_t fatattn_options::* field;
  int32_t (Setting::*parse)() const;
};

constexpr Variable kVariables[] = {
    {"TIER", &fatattn_options::tier, &Setting::as_tier},
    {"AS_ARCH", &fatattn_options::as_arch, &Setting::as_arch},
    {"SPLITS", &fatattn_options::splits, &Setting::as_splits},
    {"STRICT", &fatattn_options::strict, &Setting::as_switch},
    {"BATCH_INVARIANT", &fatattn_options::batch_invariant, &Setting::as_switch},
    {"ALLOW_UNVERIFIED", &fatattn_options::allow_unverified, &Setting::as_switch},
    {"VALIDATE", &fatattn_options::validate, &Setting::as_switch},
};

void read_call_log(const char* value, Options& options) {
  const Setting setting("CALL_LOG", value);
  if (setting.ends_with(".json")) options.call_log_file = path_of(value);
  options.logs_calls =
      !setting.is_blank() &&
      (setting.ends_with(".json") ||
       setting.as_switch_or("1, 0, or a file name that ends in .json") == FATATTN_ON);
}

// One pass over the environment costs less than a getenv for each variable.
void apply_environment(fatattn_options& raw, Options& options) {
  constexpr std::string_view kPrefix = "FATATTN_";
  for (char** entry = environ; entry && *entry; ++entry) {
    if (**entry != kPrefix[0] || std::strncmp(*entry, kPrefix.data(), kPrefix.size())) continue;
    const char* rest = *entry + kPrefix.size();
    const std::string_view name(rest, std::strcspn(rest, "="));
    if (!rest[name.size()]) continue;
    const char* value = rest + name.size() + 1;
    if (name == "TUNING") options.tuning_file = path_of(value);
    if (name == "CALL_LOG") read_call_log(value, options);
    for (const Variable& variable : kVariables) {
      if (variable.name != name || raw.*variable.field != 0) continue;
      const Setting setting(name, value);
      if (!setting.is_blank()) raw.*variable.field = (setting.*variable.parse)();
    }
  }
}

int choice(const char* name, int32_t value, bool is_valid, const char* expected) {
  if (value == 0 || value == FATATTN_AUTO) return 0;
  if (!is_valid) bad_value("options.", name, " is ", value, "; it must be ", expected);
  return value;
}

bool is_on(const char* name, int32_t value) {
  if (value < FATATTN_DEFAULT || value > FATATTN_ON) {
    bad_value("options.", name, " is ", value, "; it must be FATATTN_DEFAULT, _OFF or _ON");
  }
  return value == FATATTN_ON;
}

}  // namespace

Options resolve_options(const fatattn_options* given) {
  fatattn_options raw = given ? read_sized(given, "options") : fatattn_options{};
  expect_known_bits("options.reserved", raw.reserved, 0);
  Options options;
  apply_environment(raw, options);
  options.tier = Tier(choice("tier", raw.tier, raw.tier > 0 && raw.tier <= FATATTN_TIER_TCGEN05,
                             "a FATATTN_TIER_* value"));
  options.as_arch =
      choice("as_arch", raw.as_arch, is_plausible_sm(raw.as_arch), "an architecture such as 86");
  options.splits =
      choice("splits", raw.splits, raw.splits > 0 && raw.splits <= kMaxSplits, "from 1 to 1024");
  options.strict = is_on("strict", raw.strict);
  options.batch_invariant = is_on("batch_invariant", raw.batch_invariant);
  options.allow_unverified = is_on("allow_unverified", raw.allow_unverified);
  options.validate = is_on("validate", raw.validate);
  return options;
}

std::string tuning_file_setting() {
  const char* value = std::getenv("FATATTN_TUNING");
  return value ? path_of(value) : "";
}

}  // namespace fatattn
