// Exports a kernel's entry points, and is included after its source. KILN_KERNEL is the name that was launched.

#include "kernelkiln_signature.h"

#define KILN_EXPORTED extern "C" __attribute__((visibility("default"), externally_visible))

namespace kiln {

template <class... P> constexpr auto codes(void (*)(P...)) {
    struct { unsigned long long of[sizeof...(P) + 1]; } all = {{kernelkiln_signature::Parameter<P>::code..., 0}};
    return all;
}

template <int... Place> struct Places {};
template <auto Kernel, class... P> void call(void (*)(P...)) {
    [&]<int... Place>(Places<Place...>) {
        Kernel(*(P*)arguments[Place]...);
    }(Places<__integer_pack(int(sizeof...(P)))...>());
}

}  // namespace kiln

// Everything is inlined, so that a fault's address maps to a line of the kernel's source and not of a header.
KILN_EXPORTED __attribute__((flatten)) void kiln_entry() { kiln::call<&KILN_KERNEL>(&KILN_KERNEL); }

KILN_EXPORTED const unsigned long long* kiln_signature() {
    static constexpr auto all = kiln::codes(&KILN_KERNEL);
    return all.of;
}

// The symbol table gives each shared variable's distance from this one.
KILN_EXPORTED char* kiln_shared_anchor() {
    static __shared__ char kiln_anchor;
    return &kiln_anchor;
}
