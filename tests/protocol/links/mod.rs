//! Real relays, machines and codecs, over links that have a rate, a delay and buffers without end.

mod codec;
mod contact;
mod net;
mod settling;
mod thin;
