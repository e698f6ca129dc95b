// Options as people type them: in any case, with stray spaces or quotes.
#pragma once

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "fatkernels/runtime/error.h"
#include "fatkernels/runtime/target.h"

namespace fk {

// It keeps views of its arguments.
class Setting {
 public:
  static constexpr char kStrays[] = " \t\r\n\"'";

  // Errors name it as `kind` and then `name`.
  Setting(std::string_view name, const char* value,
          const char* kind = "the environment variable " FK_PREFIX)
      : kind_(kind), name_(name), typed_(value) {
    for (const char* c = value; *c; ++c) {
      if (!std::strchr(kStrays, *c)) text_ += char(std::tolower(static_cast<unsigned char>(*c)));
    }
  }

  // In lower case, without the strays.
  const std::string& text() const { return text_; }
  bool is_blank() const { return text_.empty(); }

  bool as_switch(const char* expected = "1 or 0") const {
    if (is_one_of({"1", "true", "on", "yes"})) return true;
    if (is_one_of({"0", "false", "off", "no"})) return false;
    refuse(expected);
  }

  Tier as_tier() const {
    for (int tier = 0; tier < int(std::size(kTierNames)); ++tier) {
      if (text_ == kTierNames[tier]) return Tier(tier);
    }
    refuse("auto, cpu, simt, mma, wgmma or tcgen05");
  }

  // Zero for auto.
  int as_count(int most) const {
    const int count = text_ == "auto" ? 0 : number(text_);
    if (count < 0 || count > most) refuse(concat("auto, or a count from 1 to ", most));
    return count;
  }

  int as_arch() const {
    if (text_ == "auto") return 0;
    std::string digits = text_;
    if (digits.starts_with("sm")) digits.erase(0, digits.starts_with("sm_") ? 3 : 2);
    if (digits.ends_with('a') || digits.ends_with('f')) digits.pop_back();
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

  [[noreturn]] void refuse(const std::string& expected) const {
    bad_value(kind_, name_, " is '", typed_, "'; it must be ", expected);
  }

  const char* kind_;
  std::string_view name_;
  const char* typed_;
  std::string text_;
};

struct PolicyOption {
  const char* name;
  const char* variable;
  void (*set)(Policy&, const Setting&);
};

constexpr PolicyOption kPolicyOptions[] = {
    {"tier", FK_PREFIX "TIER", [](Policy& to, const Setting& is) { to.tier = is.as_tier(); }},
    {"as_arch", FK_PREFIX "AS_ARCH",
     [](Policy& to, const Setting& is) { to.as_arch = is.as_arch(); }},
    {"strict", FK_PREFIX "STRICT",
     [](Policy& to, const Setting& is) { to.strict = is.as_switch(); }},
    {"allow_unverified", FK_PREFIX "ALLOW_UNVERIFIED",
     [](Policy& to, const Setting& is) { to.allow_unverified = is.as_switch(); }},
};

inline void read_environment(const PolicyOption& option, Policy& policy) {
  const char* value = std::getenv(option.variable);
  const Setting setting(option.variable, value ? value : "", "the environment variable ");
  if (!setting.is_blank()) option.set(policy, setting);
}

inline Policy policy_from_environment() {
  Policy policy;
  for (const PolicyOption& option : kPolicyOptions) read_environment(option, policy);
  return policy;
}

}  // namespace fk
