// Gets latenta into ggml's CPU back end.
#pragma once

namespace latenta_ggml {

/// Throws, and changes nothing, if the loaded CPU back end cannot be extended.
void install_hook();

}  // namespace latenta_ggml
