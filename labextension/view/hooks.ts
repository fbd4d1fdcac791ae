import type { RefObject } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { asError } from "../client";

export interface Answer<T> {
  /** The latest answer, which stays while the next one is on its way. */
  value?: T;
  /** The question that `value` or `error` answers. */
  question?: string;
  error?: Error;
  pending: boolean;
  retry: () => void;
}

/** Asks whenever `question` changes, one request at a time: those overtaken are never sent. */
export function useAnswer<T>(question: string | null, ask: () => Promise<T>): Answer<T> {
  const [state, setState] = useState<{ value?: T; error?: Error; question?: string }>({});
  const asking = useRef(false);
  const pending = question !== null && question !== state.question;
  useLayoutEffect(() => {
    if (!pending || asking.current) return;
    asking.current = true;
    const settle = (result: { value?: T; error?: Error }) => {
      asking.current = false;
      setState({ ...result, question });
    };
    ask().then(
      (value) => settle({ value }),
      (error: unknown) => settle({ error: asError(error) }),
    );
  });
  return { ...state, pending, retry: () => setState({}) };
}

/** An element's size. It keeps its last one while a notebook holds it out of the page. */
export function useSize<E extends HTMLElement>() {
  const ref = useRef<E>(null);
  const [size, setSize] = useState({ width: 0, height: 0 });
  useLayoutEffect(() => {
    const element = ref.current;
    if (!element) return;
    const measure = () => {
      const { clientWidth: width, clientHeight: height } = element;
      if (width) setSize({ width, height });
    };
    const observer = new ResizeObserver(measure);
    observer.observe(element);
    measure();
    return () => observer.disconnect();
  }, []);
  return [ref, size] as const;
}

/** Whether an element is on screen. */
export function useInSight<E extends HTMLElement>() {
  const ref = useRef<E>(null);
  const [inSight, setInSight] = useState(false);
  useLayoutEffect(() => {
    const observer = new IntersectionObserver((entries) =>
      setInSight(entries.at(-1)?.isIntersecting ?? false),
    );
    if (ref.current) observer.observe(ref.current);
    return () => observer.disconnect();
  }, []);
  return [ref, inSight] as const;
}

/** False at first, and true once the component has been shown for so long. */
export function useElapsed(milliseconds: number): boolean {
  const [elapsed, setElapsed] = useState(false);
  useEffect(() => {
    const timer = setTimeout(() => setElapsed(true), milliseconds);
    return () => clearTimeout(timer);
  }, [milliseconds]);
  return elapsed;
}

/** When the focused control disappears, the focus goes to the nearest focusable part around it. */
export function useKeptFocus(ref: RefObject<HTMLElement | null>): void {
  useLayoutEffect(() => {
    const root = ref.current;
    if (!root) return;
    let around: HTMLElement[] = [];
    const listening = new AbortController();
    const note = (event: Event) => {
      around = event
        .composedPath()
        .filter((node): node is HTMLElement => node instanceof HTMLElement && root.contains(node));
    };
    const check = () => {
      if (!around[0] || around[0].matches(":focus")) return;
      const lost = !root.contains(around[0]) && document.activeElement === document.body;
      const heir = around.find((part) => root.contains(part) && part.hasAttribute("tabindex"));
      around = [];
      if (lost) heir?.focus({ preventScroll: true });
    };
    root.addEventListener("focusin", note, listening);
    // Later, because the focus leaves an element just before that is removed.
    root.addEventListener("focusout", () => setTimeout(check), listening);
    const observer = new MutationObserver(check);
    observer.observe(root, { childList: true, subtree: true });
    return () => {
      listening.abort();
      observer.disconnect();
    };
  }, [ref]);
}

/**
 * Makes a double click on these controls count once. Their first click changes the view, so the
 * second would land on whatever has come to lie under the pointer.
 */
export function useSingleClicks(ref: RefObject<HTMLElement | null>, controls: string): void {
  useLayoutEffect(() => {
    const listening = new AbortController();
    let beganOnControl = false;
    const onClick = (event: MouseEvent) => {
      if (event.detail <= 1) beganOnControl = !!(event.target as Element).closest(controls);
      else if (beganOnControl) event.stopPropagation();
    };
    ref.current?.addEventListener("click", onClick, { capture: true, signal: listening.signal });
    return () => listening.abort();
  }, [ref, controls]);
}
