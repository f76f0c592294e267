// The double's GPU: streams of steps, run by one thread, and only as far as somebody is waiting for.
// So work that the engine has failed to wait for has not happened, and gives a wrong answer.
#pragma once

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace stand_in {

constexpr int kGpus = 8;

using Step = std::function<bool()>;  // called again until it returns true

struct Stream {
  int gpu;
  bool held = false;  // by a test
  std::deque<Step> steps;
  size_t enqueued = 0, finished = 0, wanted = 0;
};

struct Point {
  Stream* stream = nullptr;
  size_t position = 0;
};

// What has to make progress beside the streams.
struct Poller {
  virtual bool pump() = 0;  // returns whether anything has moved
  virtual void list(std::vector<pollfd>* descriptors) = 0;
};

struct State {
  std::mutex mutex;  // guards everything
  std::condition_variable progressed;
  std::deque<Stream> streams;  // the first are the GPUs' default ones
  std::vector<Poller*> pollers;
  std::map<std::string, long> counts;
  std::string misuses;
  int bell = -1;
  bool wanted_more = false;
};

inline State& state = *new State;  // its thread outlives the destructors
inline thread_local int current_gpu = -1;

// Every function of the double starts with one.
struct Call : std::unique_lock<std::mutex> {
  explicit Call(const char* name) : unique_lock(state.mutex) { ++state.counts[name], ++state.counts["calls"]; }
};

inline bool require(bool condition, const std::string& misuse) {
  if (!condition) state.misuses += misuse + "\n";
  return condition;
}

inline void wake() { eventfd_write(state.bell, 1); }

// Returns whether the stream is there already.
inline bool want(Point point) {
  if (!point.stream || point.stream->finished >= point.position) return true;
  if (point.stream->wanted < point.position) {
    point.stream->wanted = point.position;
    state.wanted_more = true;
    wake();
  }
  return false;
}

inline Point end_of(Stream* stream) { return {stream, stream->enqueued}; }

inline Point enqueue(Stream* stream, Step step) {
  stream->steps.push_back(std::move(step));
  ++stream->enqueued;
  return end_of(stream);
}

inline Stream* stream_of(void* handle) {
  if (!require(current_gpu >= 0, "a stream was used on a thread with no GPU")) return &state.streams[0];
  Stream* stream = handle ? static_cast<Stream*>(handle) : &state.streams[current_gpu];
  require(stream->gpu == current_gpu, "a stream was used while another GPU was current");
  return stream;
}

inline void run_gpu() {
  std::unique_lock lock(state.mutex);
  for (;;) {
    bool moved = std::exchange(state.wanted_more, false);
    for (Poller* poller : state.pollers) moved |= poller->pump();
    for (Stream& stream : state.streams) {
      while (!stream.held && stream.finished < stream.wanted && stream.steps.front()()) {
        stream.steps.pop_front();
        ++stream.finished;
        moved = true;
      }
    }
    if (moved) state.progressed.notify_all();
    std::vector<pollfd> descriptors{{state.bell, POLLIN, 0}};
    for (Poller* poller : state.pollers) poller->list(&descriptors);
    lock.unlock();
    eventfd_t rings;
    poll(descriptors.data(), descriptors.size(), moved ? 0 : 100);
    eventfd_read(state.bell, &rings);
    lock.lock();
  }
}

inline void start_gpu() {
  if (state.bell >= 0) return;
  state.bell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
  for (int gpu = 0; gpu < kGpus; ++gpu) state.streams.push_back({gpu});
  std::thread(run_gpu).detach();
}

}  // namespace stand_in
