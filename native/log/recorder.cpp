#include "log/recorder.h"

#include <algorithm>
#include <chrono>
#include <deque>
#include <mutex>

#include "log/probe.h"

namespace fatattn::recorder {
namespace {

using TallyRows = std::vector<std::shared_ptr<TallyRow>>;

// A call that its GPU may not have finished.
struct Pending {
  int ordinal;
  std::unique_ptr<Probe> probe;
  Usage usage;
  TallyRows rows;
};

struct State {
  std::mutex mutex;
  std::vector<Tally*> tallies;
  std::deque<Pending> pending;
  std::map<int, std::vector<std::unique_ptr<Probe>>> idle_probes;  // by ordinal

  TallyRows count(const LoggedCall& call, Tally* also) {
    TallyRows rows;
    for (Tally* tally : tallies) rows.push_back(tally->count(call));
    if (also) rows.push_back(also->count(call));
    return rows;
  }

  // A call that has not finished goes to the back, so that a stalled stream holds up no other.
  void settle_oldest(bool waits) {
    Pending call = std::move(pending.front());
    pending.pop_front();
    const gpu::Stream current(call.ordinal, nullptr, false);
    if (!waits && !call.probe->has_finished()) return pending.push_back(std::move(call));
    const auto microseconds = call.probe->microseconds();
    if (!microseconds) return call.probe.reset();
    const Traffic traffic = call.usage.traffic(call.usage.vectors);
    for (const auto& row : call.rows) row->measure(traffic, *microseconds);
    idle_probes[call.ordinal].push_back(std::move(call.probe));
  }

  std::unique_ptr<Probe> take_probe(int ordinal) {
    const std::lock_guard lock(mutex);
    for (int i = 0; i < 2 && !pending.empty(); ++i) settle_oldest(false);
    auto& idle = idle_probes[ordinal];
    if (idle.empty()) return std::make_unique<Probe>();
    std::unique_ptr<Probe> probe = std::move(idle.back());
    idle.pop_back();
    return probe;
  }
};

// Never destroyed: the exit log reads it last of all.
State& state() {
  static State* const instance = new State;
  return *instance;
}

size_t padded_bytes(const Usage::Vector& vector) {
  return round_up(vector.indices.extent(vector.count).bytes, 8);
}

}  // namespace

void open(Tally& tally) {
  const std::lock_guard lock(state().mutex);
  state().tallies.push_back(&tally);
  ++open_logs;
}

void close(Tally& tally) {
  const std::lock_guard lock(state().mutex);
  auto& tallies = state().tallies;
  tallies.erase(std::remove(tallies.begin(), tallies.end(), &tally), tallies.end());
  open_logs = int(tallies.size());
}

void read(const std::function<void()>& look) {
  const std::lock_guard lock(state().mutex);
  while (!state().pending.empty()) state().settle_oldest(true);
  look();
}

void run_on_cpu(const LoggedCall& call, Tally* also, const std::function<void()>& work) {
  const Traffic traffic = call.usage.traffic(call.usage.vectors);
  const auto start = std::chrono::steady_clock::now();
  work();
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  const std::lock_guard lock(state().mutex);
  for (const auto& row : state().count(call, also)) row->measure(traffic, time.count());
}

void run_on_gpu(LoggedCall call, Tally* also, gpu::Stream& stream,
                const std::function<void()>& work) {
  call.ordinal = stream.ordinal();
  call.is_captured = Probe::is_captured(stream.handle());
  if (call.is_captured) {
    work();
    const std::lock_guard lock(state().mutex);
    state().count(call, also);
    return;
  }

  std::unique_ptr<Probe> probe = state().take_probe(call.ordinal);
  size_t bytes = 0, offset = 0;
  for (const Usage::Vector& vector : call.usage.vectors) bytes += padded_bytes(vector);
  probe->reset(stream.handle(), bytes);
  stream.attach(*probe);
  work();
  probe->stop();
  for (Usage::Vector& vector : call.usage.vectors) {
    const auto [lowest, size] = vector.indices.extent(vector.count);
    if (size == 0 || !probe->copied()) continue;
    probe->copy(offset, vector.indices.data + lowest, size);
    vector.indices.data = probe->copied() + offset - lowest;
    offset += padded_bytes(vector);
  }
  probe->seal();

  const std::lock_guard lock(state().mutex);
  TallyRows rows = state().count(call, also);
  state().pending.push_back(
      {call.ordinal, std::move(probe), std::move(call.usage), std::move(rows)});
}

}  // namespace fatattn::recorder
