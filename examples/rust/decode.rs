//! A decode step on the CPU, through bindings that bindgen makes from the header. `run` builds it.
use std::ffi::CStr;
use std::mem::size_of;

#[allow(dead_code, non_camel_case_types)]
mod ffi {
    include!(env!("FATATTN_BINDINGS"));
}

const HEADS: usize = 8; // which share one KV head
const KEYS: usize = 300;
const DIM: usize = 64;

type Row = [f32; DIM];

fn random_rows(count: usize, seed: &mut u32) -> Vec<Row> {
    let mut next = |_| {
        *seed = seed.wrapping_mul(1664525).wrapping_add(1013904223);
        *seed as f32 / u32::MAX as f32 * 4.0 - 2.0
    };
    (0..count).map(|_| [(); DIM].map(&mut next)).collect()
}

fn tensor(rows: &mut [Row], heads: usize) -> ffi::fatattn_tensor {
    let (tokens, heads, row) = ((rows.len() / heads) as i64, heads as i64, size_of::<Row>() as i64);
    ffi::fatattn_tensor {
        data: rows.as_mut_ptr().cast(),
        type_: ffi::FATATTN_F32 as i32,
        rank: 4,
        shape: [1, tokens, heads, DIM as i64, 0, 0],
        strides: [0, heads * row, row, 4, 0, 0],
    }
}

fn check(status: ffi::fatattn_status) -> Result<(), String> {
    if status == ffi::FATATTN_OK as i32 {
        return Ok(());
    }
    Err(unsafe { CStr::from_ptr(ffi::fatattn_last_error()) }.to_string_lossy().into_owned())
}

fn is_right(query: &Row, keys: &[Row], values: &[Row], out: &Row) -> bool {
    let dot = |key: &Row| key.iter().zip(query).map(|(a, b)| f64::from(a * b)).sum::<f64>();
    let weights: Vec<f64> = keys.iter().map(|key| (dot(key) / (DIM as f64).sqrt()).exp()).collect();
    (0..DIM).all(|i| {
        let sum: f64 = weights.iter().zip(values).map(|(w, value)| w * f64::from(value[i])).sum();
        (f64::from(out[i]) - sum / weights.iter().sum::<f64>()).abs() < 1e-4
    })
}

fn main() -> Result<(), String> {
    let mut seed = 1;
    let [mut q, mut k, mut v] = [HEADS, KEYS, KEYS].map(|count| random_rows(count, &mut seed));
    let mut out = vec![[f32::NAN; DIM]; HEADS];
    let mut args = ffi::fatattn_attention_args {
        struct_size: size_of::<ffi::fatattn_attention_args>() as u64,
        q: tensor(&mut q, HEADS),
        k: tensor(&mut k, 1),
        v: tensor(&mut v, 1),
        out: tensor(&mut out, HEADS),
        ..Default::default()
    };
    args.call.device_type = ffi::FATATTN_DEVICE_CPU as i32;

    let mut plan = ffi::fatattn_plan {
        struct_size: size_of::<ffi::fatattn_plan>() as u64,
        ..Default::default()
    };
    check(unsafe { ffi::fatattn_attention_query(&args, &mut plan) })?;
    let mut workspace = vec![0u8; plan.workspace_bytes as usize + 15];
    let skipped = workspace.as_ptr().align_offset(16);
    args.call.workspace = workspace[skipped..].as_mut_ptr().cast();
    args.call.workspace_bytes = plan.workspace_bytes;
    check(unsafe { ffi::fatattn_attention(&args) })?;

    if !q.iter().zip(&out).all(|(query, row)| is_right(query, &k, &v, row)) {
        return Err("WRONG".into());
    }
    println!("{}: right", unsafe { CStr::from_ptr(plan.kernel.as_ptr()) }.to_string_lossy());
    Ok(())
}
