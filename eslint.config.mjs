import hooks from "eslint-plugin-react-hooks";
import typescript from "typescript-eslint";

export default typescript.config({
  files: ["labextension/**/*.{ts,tsx}"],
  extends: [typescript.configs.recommendedTypeChecked, typescript.configs.stylisticTypeChecked],
  languageOptions: { parserOptions: { projectService: true } },
  plugins: { "react-hooks": hooks },
  rules: { "react-hooks/rules-of-hooks": "error", "react-hooks/exhaustive-deps": "error" },
});
