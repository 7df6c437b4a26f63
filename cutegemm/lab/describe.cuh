// Hands a kernel's layout objects to Python, where capture.py reads them.
// Host code only, so it runs with no GPU:
//
//   LAB_DESCRIBE(lab::Description().mma("mma", Mma{}).copy("load", Load{}).layout("sA", SmemA{}))
#pragma once

#include <sstream>
#include <string>

#include <cute/tensor.hpp>

namespace lab {

class Description {
 public:
  template <class TiledMma>
  Description& mma(char const* name, TiledMma const& mma) {
    open(name);
    json_ << "\"tile\":[" << int(cute::tile_size<0>(mma)) << "," << int(cute::tile_size<1>(mma))
          << "," << int(cute::tile_size<2>(mma)) << "]"
          << ",\"a\":\"" << mma.get_layoutA_TV() << "\""
          << ",\"b\":\"" << mma.get_layoutB_TV() << "\""
          << ",\"c\":\"" << mma.get_layoutC_TV() << "\"}";
    return *this;
  }

  template <class TiledCopy>
  Description& copy(char const* name, TiledCopy const& copy) {
    open(name);
    json_ << "\"tile\":[" << int(cute::tile_size<0>(copy)) << "," << int(cute::tile_size<1>(copy))
          << "]"
          << ",\"src\":\"" << copy.get_layoutS_TV() << "\""
          << ",\"dst\":\"" << copy.get_layoutD_TV() << "\""
          << ",\"src_values\":" << int(TiledCopy::NumValSrc)
          << ",\"dst_values\":" << int(TiledCopy::NumValDst) << "}";
    return *this;
  }

  // Pass a GMMA layout, whose swizzle acts on the pointer, through
  // cute::as_position_independent_swizzle_layout first.
  template <class Layout>
  Description& layout(char const* name, Layout const& layout) {
    open(name);
    json_ << "\"layout\":\"" << layout << "\"}";
    return *this;
  }

  std::string str() const { return "{" + json_.str() + "}"; }

 private:
  void open(char const* name) { json_ << (json_.tellp() > 0 ? ",\"" : "\"") << name << "\":{"; }

  std::ostringstream json_;
};

}  // namespace lab

// Exports a description, for capture.described to read from the built library.
#define LAB_DESCRIBE(...)                                \
  extern "C" char const* lab_describe() {                \
    static std::string const text = (__VA_ARGS__).str(); \
    return text.c_str();                                 \
  }
