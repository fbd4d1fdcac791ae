import { LabIcon } from "@jupyterlab/ui-components";
import svgstr from "./icon.svg";

export const ICON = new LabIcon({ name: "tfinspect:icon", svgstr });
