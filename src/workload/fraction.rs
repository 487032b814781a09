//! Parts of a GPU that a pod asks the KAI scheduler for, by annotation and with no resource.

use super::MAX_COST;
use super::object::Annotations;
use crate::api::parse_quantity;
use crate::protocol::Gpus;

const WHOLE: Gpus = Gpus::whole(1);

/// What the annotations cost, and what is wrong with them. One that cannot be read is taken at its
/// worst, so that it does not come free where no webhook has refused it.
pub(super) fn read(annotations: &Annotations) -> (Gpus, Option<String>) {
    let Annotations {
        gpu_fraction,
        gpu_memory,
        gpu_fraction_num_devices,
        containers_with_gpu_memory,
        ..
    } = annotations;
    if gpu_fraction.is_none() && gpu_memory.is_none() && *containers_with_gpu_memory == 0 {
        return (Gpus::ZERO, None);
    }
    let mut flaw = None;
    let mut check =
        |name: &str, text: &Option<String>, expected: &str, read: fn(&str) -> Option<i64>| {
            let text = text.as_deref()?;
            if read(text).is_none() {
                let shown: String = text.chars().take(40).collect();
                flaw.get_or_insert(format!(
                    "the annotation {name} is {shown:?}, and must be {expected}"
                ));
            }
            read(text)
        };
    let fraction = check(
        "gpu-fraction",
        gpu_fraction,
        "a number above 0 and at most 1, such as \"0.5\"",
        fraction,
    );
    let count = |text: &str| text.parse::<i64>().ok().filter(|count| *count > 0);
    check("gpu-memory", gpu_memory, "a whole number of MiB", count);
    let devices = check(
        "gpu-fraction-num-devices",
        gpu_fraction_num_devices,
        "a whole number above 0",
        count,
    );
    // What part of a GPU some memory is depends on the node that the pod has not got yet.
    let each = fraction
        .filter(|_| gpu_memory.is_none())
        .unwrap_or(WHOLE.milli());
    // KAI repeats a pod's `gpu-fraction` or `gpu-memory` as one container's memory, so the first adds nothing.
    let further_containers =
        i64::try_from(containers_with_gpu_memory.saturating_sub(1)).unwrap_or(i64::MAX);
    let each = each.saturating_add(WHOLE.milli().saturating_mul(further_containers));
    (
        Gpus::from_milli(each.saturating_mul(devices.unwrap_or(1))).min(MAX_COST),
        flaw,
    )
}

/// In thousandths. KAI reads a float, so a quantity's suffix is no number.
fn fraction(text: &str) -> Option<i64> {
    let is_float = text.parse::<f64>().is_ok();
    parse_quantity(text)
        .ok()
        .filter(|part| is_float && part.is_positive() && *part <= WHOLE)
        .map(Gpus::milli)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_fraction_is_charged_for_each_device_and_a_bad_one_at_its_worst() {
        let request =
            |container: &str| format!("nvidia.com/container.{container}.gpu-memory.request");
        for (annotations, milli, flawed) in [
            (
                json!({"gpu-fraction": "0.6", "gpu-fraction-num-devices": "2"}),
                1200,
                false,
            ),
            (json!({"gpu-fraction": "1e-4"}), 1, false),
            (
                json!({"gpu-memory": "2000", "gpu-fraction-num-devices": "3"}),
                3000,
                false,
            ),
            (
                json!({"gpu-fraction": "0.1", "gpu-memory": "80000"}),
                1000,
                false,
            ),
            (json!({"gpu-fraction-num-devices": "2"}), 0, false),
            (
                json!({"gpu-fraction": "0.5", "gpu-fraction-num-devices": "9223372036854775807"}),
                MAX_COST.milli(),
                false,
            ),
            (
                json!({"gpu-fraction": "0.5", "gpu-fraction-num-devices": "-2"}),
                500,
                true,
            ),
            (json!({"gpu-memory": "lots"}), 1000, true),
            (
                json!({request("a"): "8Gi", "nvidia.com/container.a.gpu-memory.limit": "16Gi"}),
                1000,
                false,
            ),
            (
                json!({request("a"): "8Gi", request("b"): "8Gi", "gpu-fraction-num-devices": "2"}),
                4000,
                false,
            ),
            (
                json!({request("a"): "8Gi", "gpu-fraction": "0.5"}),
                500,
                false,
            ),
            (
                json!({"nvidia.com/container.a.gpu-compute.mode": "time-slicing"}),
                0,
                false,
            ),
        ] {
            let (cost, flaw) = read(&serde_json::from_value(annotations.clone()).unwrap());
            assert_eq!(
                (cost.milli(), flaw.is_some()),
                (milli, flawed),
                "{annotations}"
            );
        }
        for text in ["NaN", "-1", "0", "1.5", "inf", "500m", "0x1p-2", ""] {
            let (cost, flaw) = read(&Annotations {
                gpu_fraction: Some(text.to_owned()),
                ..Annotations::default()
            });
            assert!(
                cost == WHOLE && flaw.is_some_and(|flaw| flaw.contains(text)),
                "{text}"
            );
        }
    }
}
