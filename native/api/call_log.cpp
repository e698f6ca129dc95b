#include "api/entry.h"
#include "log/recorder.h"

using namespace fatattn;

struct fatattn_call_log {
  Tally tally;
  std::string table, json;
};

fatattn_status fatattn_call_log_open(fatattn_call_log** log) {
  return guarded([&] {
    if (!log) bad_value("log is null");
    auto opened = std::make_unique<fatattn_call_log>();
    recorder::open(opened->tally);
    *log = opened.release();
  });
}

fatattn_status fatattn_call_log_read(fatattn_call_log* log, const char** table, const char** json) {
  return guarded([&] {
    if (!log) bad_value("log is null");
    recorder::read([&] {
      if (table) *table = (log->table = log->tally.table()).c_str();
      if (json) *json = (log->json = log->tally.json()).c_str();
    });
  });
}

void fatattn_call_log_close(fatattn_call_log* log) {
  if (log) guarded([&] { recorder::close(log->tally); });
  delete log;
}
