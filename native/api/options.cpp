#include "api/options.h"

#include <unistd.h>

#include "api/entry.h"
#include "fatkernels/runtime/setting.h"

namespace fatattn {
namespace {

static_assert(int(Tier::kCpu) == FATATTN_TIER_CPU && int(Tier::kSimt) == FATATTN_TIER_SIMT &&
              int(Tier::kMma) == FATATTN_TIER_MMA && int(Tier::kWgmma) == FATATTN_TIER_WGMMA &&
              int(Tier::kTcgen05) == FATATTN_TIER_TCGEN05);

// A shell leaves ~ alone inside quotes.
std::string path_of(std::string_view typed) {
  typed.remove_prefix(std::min(typed.find_first_not_of(Setting::kStrays), typed.size()));
  typed = typed.substr(0, typed.find_last_not_of(Setting::kStrays) + 1);
  const char* home = typed.substr(0, 2) == "~/" ? std::getenv("HOME") : nullptr;
  return home ? concat(home, typed.substr(1)) : std::string(typed);
}

int32_t as_switch(const Setting& setting) { return setting.as_switch() ? FATATTN_ON : FATATTN_OFF; }

struct Variable {
  std::string_view name;
  int32_t fatattn_options::* field;
  int32_t (*parse)(const Setting&);
};

constexpr Variable kVariables[] = {
    {"TIER", &fatattn_options::tier, [](const Setting& is) { return int32_t(is.as_tier()); }},
    {"AS_ARCH", &fatattn_options::as_arch, [](const Setting& is) { return is.as_arch(); }},
    {"SPLITS", &fatattn_options::splits, [](const Setting& is) { return is.as_count(kMaxSplits); }},
    {"STRICT", &fatattn_options::strict, as_switch},
    {"BATCH_INVARIANT", &fatattn_options::batch_invariant, as_switch},
    {"ALLOW_UNVERIFIED", &fatattn_options::allow_unverified, as_switch},
    {"VALIDATE", &fatattn_options::validate, as_switch},
};

void read_call_log(const char* value, Options& options) {
  const Setting setting("CALL_LOG", value);
  const bool is_file = setting.text().ends_with(".json");
  if (is_file) options.call_log_file = path_of(value);
  options.logs_calls = !setting.is_blank() &&
                       (is_file || setting.as_switch("1, 0, or a file name that ends in .json"));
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
      if (!setting.is_blank()) raw.*variable.field = variable.parse(setting);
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
