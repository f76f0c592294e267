// A Gloo context that sends and receives through one of our transports. Gloo's own TCP transport accepts any
// connection that arrives, cannot be interrupted in a collective, and is often built without TLS.
#pragma once

#include <gloo/allgatherv.h>
#include <gloo/allreduce.h>
#include <gloo/broadcast.h>
#include <gloo/context.h>
#include <gloo/transport/context.h>

#include <stdexcept>

#include "engine/backends/reduction.hpp"

namespace engine {

// The calls into the transport. On failure, each returns -1 with a Python exception set.
struct Hooks {
  void* group;
  int (*send)(void* group, int peer, const char* data, int64_t bytes, int* done);
  int (*receive)(void* group, int peer, char* data, int64_t bytes, int* done);
  int (*wait)(void* group, const int* done, int count);
};

// The C++ exception only unwinds Gloo's stack. Cython then raises the Python exception that is already set.
inline void check(int status) {
  if (status < 0) throw std::runtime_error("the transport has failed");
}

[[noreturn]] inline void unused() { throw std::logic_error("Gloo used a call that the transport lacks"); }

// Gloo's slot numbers are ignored, because all members run one collective at a time and post their transfers
// in matching order.
class HookedBuffer final : public gloo::transport::UnboundBuffer {
 public:
  HookedBuffer(Hooks hooks, void* data, size_t bytes) : UnboundBuffer(data, bytes), hooks_(hooks) {}

  void send(int peer, uint64_t, size_t offset, size_t bytes) override {
    check(hooks_.send(hooks_.group, peer, at(offset), length(offset, bytes), &sent_));
  }
  void recv(int peer, uint64_t, size_t offset, size_t bytes) override {
    check(hooks_.receive(hooks_.group, peer, at(offset), length(offset, bytes), &received_));
  }
  bool waitSend(int*, std::chrono::milliseconds) override {
    check(hooks_.wait(hooks_.group, &sent_, ++sends_awaited_));
    return true;
  }
  bool waitRecv(int*, std::chrono::milliseconds) override {
    check(hooks_.wait(hooks_.group, &received_, ++receives_awaited_));
    return true;
  }
  void recv(std::vector<int>, uint64_t, size_t, size_t) override { unused(); }
  void abortWaitRecv() override { unused(); }
  void abortWaitSend() override { unused(); }

 private:
  char* at(size_t offset) const { return static_cast<char*>(ptr) + offset; }
  int64_t length(size_t offset, size_t bytes) const {
    return bytes == kUnspecifiedByteCount ? size - offset : bytes;
  }

  const Hooks hooks_;
  int sent_ = 0, received_ = 0, sends_awaited_ = 0, receives_awaited_ = 0;
};

// Gloo's algorithms check that a pair exists, but never use it.
class HookedPair final : public gloo::transport::Pair {
 public:
  const gloo::transport::Address& address() const override { unused(); }
  void connect(const std::vector<char>&) override { unused(); }
  void close() override {}
  void setSync(bool, bool) override { unused(); }
  std::unique_ptr<gloo::transport::Buffer> createSendBuffer(int, void*, size_t) override { unused(); }
  std::unique_ptr<gloo::transport::Buffer> createRecvBuffer(int, void*, size_t) override { unused(); }
  void send(gloo::transport::UnboundBuffer*, uint64_t, size_t, size_t) override { unused(); }
  void recv(gloo::transport::UnboundBuffer*, uint64_t, size_t, size_t) override { unused(); }
  bool isConnected() { return true; }  // Only newer releases of Gloo declare this, so it has no `override`.
};

class HookedTransport final : public gloo::transport::Context {
 public:
  HookedTransport(Hooks hooks, int rank, int size) : Context(rank, size), hooks_(hooks) {}

  std::unique_ptr<gloo::transport::Pair>& getPair(int) override { return pair_; }
  std::unique_ptr<gloo::transport::Pair>& createPair(int) override { return pair_; }
  std::unique_ptr<gloo::transport::UnboundBuffer> createUnboundBuffer(void* data, size_t bytes) override {
    return std::make_unique<HookedBuffer>(hooks_, data, bytes);
  }

 private:
  const Hooks hooks_;
  std::unique_ptr<gloo::transport::Pair> pair_ = std::make_unique<HookedPair>();
};

class HookedContext final : public gloo::Context {
 public:
  HookedContext(Hooks hooks, int rank, int size) : Context(rank, size) {
    transportContext_ = std::make_shared<HookedTransport>(hooks, rank, size);
  }
};

inline std::shared_ptr<gloo::Context> make_context(Hooks hooks, int rank, int size) {
  return std::make_shared<HookedContext>(hooks, rank, size);
}

template <class Real>
gloo::AllreduceOptions::Func adding_with(const Reduction* reduction) {
  return [reduction](void* target, const void* a, const void* b, size_t count) {
    const char* sources[] = {static_cast<const char*>(a), static_cast<const char*>(b)};
    const auto bytes = static_cast<int64_t>(count * sizeof(Real));
    apply_reduction(*reduction, {static_cast<char*>(target), sources, 2, bytes, nullptr, nullptr});
  };
}

}  // namespace engine
