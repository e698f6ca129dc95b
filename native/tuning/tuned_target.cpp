#include "tuning/tuned_target.h"

namespace fatattn {

namespace {

struct Origin {
  int sm;
  const char* source = "inherited from sm_90";
};

constexpr TuningRow<Origin> kOrigins[] = {
    {.sm = 61, .values = {.sm = 61}},
    {.sm = 70, .values = {.sm = 70}},
    {.sm = 75, .values = {.sm = 75, .source = "derived from sm_90 for a T4"}},
    {.sm = 80, .values = {.sm = 80, .source = "derived from sm_90 for an A100"}},
    {.sm = 86, .values = {.sm = 86, .source = "derived from sm_90 for an RTX 3090"}},
    {.sm = 87, .values = {.sm = 87, .source = "derived from sm_90 for a Jetson Orin"}},
    {.sm = 89, .values = {.sm = 89, .source = "derived from sm_90 for an RTX 4090"}},
    {.sm = 90, .values = {.sm = 90, .source = "measured on H100 80GB HBM3 (decode) and H200"}},
    {.sm = 90, .card = "H200", .values = {.sm = 90, .source = "measured on H200"}},
    {.sm = 100, .values = {.sm = 100}},
    {.sm = 103, .values = {.sm = 103}},
    {.sm = 110, .values = {.sm = 110}},
    {.sm = 120, .values = {.sm = 120, .source = "derived from sm_90 for an RTX 5090"}},
    {.sm = 121, .values = {.sm = 121, .source = "inherited from sm_120"}},
};

std::string tuning_of(const TunedRow* row, const TunedTarget& target) {
  if (row) return row->origin;
  const std::string built_in = built_in_tuning(target.sm, target.device.name);
  if (!target.tuned) return built_in;
  return concat(built_in, "; ", target.tuned->file,
                target.heeds_tuned_rows() ? " has no row for this shape"
                                          : " is not used with tier, as_arch or batch_invariant");
}

}  // namespace

std::string built_in_tuning(int sm, const std::string& card) {
  const Origin& origin = row_for(kOrigins, sm, card);
  return concat("sm_", origin.sm, " row, ", origin.source);
}

std::string TunedTarget::explain(const TunedRow* row, const std::string& kernels,
                                 const char* fallback, uint64_t workspace_bytes) const {
  return concat(device_line(*this), "tuning:    ", tuning_of(row, *this), "\n",
                kernels.empty() ? "kernel:    none, as there is nothing to compute\n" : kernels,
                fallback_line(fallback), "workspace: ", workspace_bytes, " bytes\n");
}

}  // namespace fatattn
