//! NVRTC, which compiles CUDA source to machine code without a toolkit.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::OnceLock;

use anyhow::{Result, anyhow, ensure};

use crate::libraries::{Version, Wanted, library};

type Program = *mut c_void;
type Texts = *const *const c_char;

library!(Nvrtc {
    version = "nvrtcVersion"(*mut c_int, *mut c_int) -> c_int;
    describe = "nvrtcGetErrorString"(c_int) -> *const c_char;
    create = "nvrtcCreateProgram"(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
    destroy = "nvrtcDestroyProgram"(*mut Program) -> c_int;
    compile = "nvrtcCompileProgram"(Program, c_int, Texts) -> c_int;
    log_size = "nvrtcGetProgramLogSize"(Program, *mut usize) -> c_int;
    log = "nvrtcGetProgramLog"(Program, *mut u8) -> c_int;
    binary_size = "nvrtcGetCUBINSize"(Program, *mut usize) -> c_int;
    binary = "nvrtcGetCUBIN"(Program, *mut u8) -> c_int;
});

fn loaded() -> Result<&'static (Nvrtc, Version)> {
    static NVRTC: OnceLock<Result<(Nvrtc, Version)>> = OnceLock::new();
    // SAFETY: the signatures are those of `nvrtc.h`, and the call writes two integers.
    let bind = |library| unsafe {
        let (nvrtc, mut version) = (Nvrtc::bind(library)?, (0, 0));
        nvrtc.check((nvrtc.version)(&mut version.0, &mut version.1)).map(|()| (nvrtc, version))
    };
    let open = || Wanted { file: "libnvrtc", package: "nvidia-cuda-nvrtc" }.open(bind);
    NVRTC.get_or_init(open).as_ref().map_err(|error| anyhow!("{error:#}"))
}

pub(crate) fn version() -> Result<Version> {
    loaded().map(|(_, version)| *version)
}

/// `headers` are pairs of a name and a text. A failure holds the compiler's log.
pub(crate) fn compile(name: &str, source: &str, headers: &[(&str, &str)], options: &[String]) -> Result<Vec<u8>> {
    let (nvrtc, _) = loaded()?;
    let terminated = |texts: Vec<&str>| texts.into_iter().map(CString::new).collect::<Result<Vec<_>, _>>();
    let pointers = |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).collect::<Vec<_>>();
    let (names, texts) = headers.iter().copied().unzip();
    let (names, texts) = (terminated(names)?, terminated(texts)?);
    let options = terminated(options.iter().map(String::as_str).collect())?;
    let (source, name, mut program) = (CString::new(source)?, CString::new(name)?, std::ptr::null_mut());
    // SAFETY: each list has the stated length and outlives its call, each buffer has the size that NVRTC asked for, and
    // the program is destroyed once, after its last use.
    unsafe {
        let (count, names, texts) = (headers.len() as c_int, pointers(&names), pointers(&texts));
        nvrtc.check((nvrtc.create)(
            &mut program,
            source.as_ptr(),
            name.as_ptr(),
            count,
            texts.as_ptr(),
            names.as_ptr(),
        ))?;
        let outcome = nvrtc.check((nvrtc.compile)(program, options.len() as c_int, pointers(&options).as_ptr()));
        let (size_of, read) =
            if outcome.is_ok() { (nvrtc.binary_size, nvrtc.binary) } else { (nvrtc.log_size, nvrtc.log) };
        let mut size = 0;
        let output = nvrtc.check(size_of(program, &mut size)).and_then(|()| {
            let mut output = vec![0; size];
            nvrtc.check(read(program, output.as_mut_ptr())).map(|()| output)
        });
        (nvrtc.destroy)(&mut program);
        let Err(error) = outcome else { return output };
        Err(anyhow!(String::from_utf8_lossy(&output?).trim_end_matches('\0').replace('\n', "\n  ")).context(error))
    }
}

impl Nvrtc {
    fn check(&self, status: c_int) -> Result<()> {
        // SAFETY: it returns a static, terminated string.
        ensure!(status == 0, "{}", unsafe { CStr::from_ptr((self.describe)(status)) }.to_string_lossy());
        Ok(())
    }
}
