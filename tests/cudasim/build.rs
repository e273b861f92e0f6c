//! Sets the library's soname to `libcuda.so`, so that once it is opened by path it stands in for the driver. The file
//! has another name, so that it can never hide a real driver by being on the library path.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so");
    }
}
